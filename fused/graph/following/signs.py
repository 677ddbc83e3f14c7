"""Facts about objects that can be checked in bulk. While they hold, nothing needs a closer look.

Signs are plain data, so that csrc/shortcut/signs.h can check them too: a tuple that has the four
words of each sign end to end, or a list of such tuples and lists.
"""

import operator
import struct
import sys
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, repeat
from typing import Any

from torch import Tensor

from fused import torch_compat
from fused.graph.following.stores import ABSENT
from fused.launch import shortcut

Signs = tuple[Any, ...] | list[Any]
# Kinds and versions are bytes, which C++ reads without a call.
_KINDS = [bytes([number]) for number in range(8)]
_VERSION, _CLASS, _ITEMS, _ENTRY, _NO_ENTRY, _FIELD, _ANSWER, _LAYOUT = _KINDS
_pack = struct.Struct("Q").pack
NEVER: Signs = _CLASS, None, None, None


def joined(signs: Iterable[Iterable[Any]]) -> tuple[Any, ...]:
    return tuple(chain.from_iterable(signs))


def versions(dictionaries: Iterable[dict[Any, Any]], noted: Iterable[int]) -> Signs:
    if sys.version_info >= (3, 12):  # There torch keeps the versions, and not the dictionaries.
        readers = (partial(torch_compat.dict_version, each) for each in dictionaries)
        return joined(map(answer, readers, noted))
    return joined(zip(repeat(_VERSION), dictionaries, repeat(None), map(_pack, noted)))


def kind(instance: object, noted: type) -> Signs:
    return _CLASS, instance, None, noted


def items(container: Any, noted: Iterable[Any] = ()) -> Signs:
    return _ITEMS, container, None, tuple(noted)


def entry(dictionary: dict[str, Any], key: str, noted: object) -> Signs:
    return _NO_ENTRY if noted is ABSENT else _ENTRY, dictionary, key, noted


def field(owner: object, name: str, noted: object) -> Signs:
    if noted is ABSENT:
        return answer(partial(hasattr, owner, name), False)
    return _FIELD, owner, name, noted


def answer(ask: Callable[[], object], noted: object) -> Signs:
    return _ANSWER, ask, None, noted


def layout(tensor: Tensor, with_address: bool) -> Signs:
    """As it is now: its shape, strides, dtype and device."""
    native = shortcut.extension()
    noted = (native.layout_of if native else _layout_of)(tensor, with_address)
    return _LAYOUT, tensor, with_address, noted


def checker() -> Callable[[Signs], bool]:
    """Tells whether signs hold. The first use may have to build it."""
    native = shortcut.extension()
    return native.hold if native else _hold


def _layout_of(tensor: Tensor, with_address: bool) -> object:
    address = with_address and torch_compat.read_address(tensor)
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address


def _has_items(container: Any, _: None, noted: tuple[Any, ...]) -> bool:
    return len(container) == len(noted) and all(map(operator.is_, container, noted))


_CHECKS: dict[bytes, Callable[[Any, Any, Any], bool]] = {
    _VERSION: lambda dictionary, _, noted: _pack(torch_compat.dict_version(dictionary)) == noted,
    _CLASS: lambda instance, _, noted: type(instance) is noted,
    _ITEMS: _has_items,
    _ENTRY: lambda dictionary, key, noted: dict.get(dictionary, key, ABSENT) is noted,
    _NO_ENTRY: lambda dictionary, key, _: not dict.__contains__(dictionary, key),
    _FIELD: lambda owner, name, noted: getattr(owner, name) is noted,
    _ANSWER: lambda ask, _, noted: bool(ask() == noted),
    _LAYOUT: lambda tensor, with_address, noted: _layout_of(tensor, with_address) == noted,
}


def _hold(signs: Signs) -> bool:
    if isinstance(signs, list):
        return all(map(_hold, signs))
    words = iter(signs)
    try:
        return all(map(operator.call, map(_CHECKS.__getitem__, words), words, words, words))
    except Exception:  # Such as a cell that has been emptied.
        return False
