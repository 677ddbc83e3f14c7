"""A second owner for a storage's memory. c10/core/RefcountedDeleter.h has no Python binding."""

import ctypes
import functools
from typing import Any

import torch
from torch import UntypedStorage

from fused.torch_compat.names import MissingNameError

_SHARE = "_ZN3c1035newStorageImplFromRefcountedDataPtrERKNS_7StorageE"
_WRAP = "_Z15THPStorage_WrapN3c107StorageE"


class _Storage(ctypes.Structure):
    """One pointer, padded so that ctypes too has it returned in memory."""

    _fields_ = (("words", ctypes.c_void_p * 3),)


@functools.cache
def _native(symbol: str, returns: type) -> Any:
    """Its calls keep the interpreter lock."""
    function = getattr(ctypes.PyDLL(torch._C.__file__), symbol, None)
    if function is None:
        raise MissingNameError(symbol)
    function.restype = returns
    return function


def second_storage(storage: UntypedStorage) -> UntypedStorage:
    """Another owner of the same memory, which is freed only once both have let go of it."""
    shared = _native(_SHARE, _Storage)(ctypes.byref(ctypes.c_void_p(storage._cdata)))
    second: UntypedStorage = _native(_WRAP, ctypes.py_object)(ctypes.byref(shared))
    return second
