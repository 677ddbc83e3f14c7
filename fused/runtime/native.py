"""The Python side of csrc/executor.cpp."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence

import torch

from fused.launch import cpu, settings
from fused.launch.backend import Backend
from fused.launch.build import SOURCES, build, find_cxx
from fused.launch.errors import KernelUnavailableError
from fused.launch.layout import span
from fused.runtime.schedule import Launch, View

_WORD = 4
REGION_BYTES = 3 * 8  # once encoded
_MAX_WORDS = 64  # kMaxWords in csrc/executor.cpp
_CPU = torch.device("cpu")


@functools.cache
def library() -> ctypes.CDLL:
    flags = [*cpu.FLAGS, *cpu.SHARED_LIBRARY]
    path = build("the executor", SOURCES / "executor.cpp", find_cxx(), flags)
    try:
        loaded = ctypes.CDLL(str(path))
    except OSError as error:
        raise KernelUnavailableError(f"{error}; delete {path} to have it built again") from error
    words, number = ctypes.c_char_p, ctypes.c_int64
    loaded.fused_execute.argtypes = (words, words, number, ctypes.c_void_p)
    loaded.fused_digest.argtypes = (words, number)
    loaded.fused_digest.restype = ctypes.c_uint64
    loaded.fused_complaint.restype = ctypes.c_char_p
    return loaded


def _is_plain_cpu(backend: Backend) -> bool:
    """The loop passes the CPU's context, which has no stream."""
    return isinstance(backend, cpu.CpuBackend) and backend.replayable


def serves(device: torch.device) -> bool:
    """Whether the native loop, and the kernels that only the runtime has, can run on a device."""
    backend = settings.backend_for(device)
    if device != _CPU or backend is None or not _is_plain_cpu(backend):
        return False
    try:
        library()
    except KernelUnavailableError as error:
        if settings.kernels_required.get():
            raise
        backend.warn_once(error)
        return False
    return True


def can_run(launch: Launch) -> bool:
    """Other launches, such as CUDA's, go through their backend."""
    backend, plan = launch.backend, launch.plan
    return _is_plain_cpu(backend) and not backend.library(plan.kernel).workspace_bytes(plan)


def program(launches: Sequence[Launch], locate: Callable[[View], tuple[int, int]]) -> bytes:
    """What `fused_execute` runs. `locate` gives a view's base, by number, and its offset."""
    words: list[int] = []
    for launch in launches:
        args, relocations = list(launch.plan.words), []
        assert len(args) <= _MAX_WORDS
        for pointer, operand in zip(launch.plan.pointers, launch.operands, strict=True):
            if isinstance(operand, View):
                base, args[pointer.field] = locate(operand)
                relocations += [pointer.field, base]
            else:
                args[pointer.field] = address(operand)
        run = ctypes.cast(launch.backend.library(launch.plan.kernel).run, ctypes.c_void_p)
        words += [run.value or 0, len(args), len(relocations) // 2, *args, *relocations]
    return encode([*words, 0, 0, 0])


def encode(words: Sequence[int]) -> bytes:
    return struct.pack(f"{len(words)}q", *words)


def address(tensor: torch.Tensor) -> int:
    """Unlike `data_ptr`, this does not count as a write: see weights.py."""
    start = torch._C._data_address(tensor)  # type: ignore[attr-defined]
    return int(start + tensor.storage_offset() * tensor.itemsize)


def region(tensor: torch.Tensor, samples: int | None = None) -> tuple[int, int, int]:
    """What `fused_digest` takes to read all of a tensor, or about so many places in it."""
    size = span(tensor.shape, tensor.stride(), tensor.dtype) if tensor.numel() else 0
    # An odd step does not keep to one column.
    step = _WORD * (size // _WORD // samples | 1) if samples else _WORD
    return address(tensor), size, step


def digest(tensor: torch.Tensor) -> int:
    return int(library().fused_digest(encode(region(tensor)), 1))
