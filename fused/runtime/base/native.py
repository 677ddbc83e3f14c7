"""The Python side of csrc/executor.cpp."""

import ctypes
import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from fused import torch_compat
from fused.launch import cpu, settings
from fused.launch.backend import Backend
from fused.launch.errors import KernelUnavailableError
from fused.runtime.base.schedule import Launch, View
from fused.runtime.base.sizes import Size, value_of

_MAX_WORDS = 160  # kMaxWords in csrc/executor.cpp
_CPU = torch.device("cpu")


def load(name: str, source: str) -> ctypes.CDLL:
    """One of the runtime's own libraries, which hold no kernel."""
    path = cpu.build_helper(name, source)
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise KernelUnavailableError(f"{error}; delete {path} to have it built again") from error


@functools.cache
def library() -> ctypes.CDLL:
    loaded, words = load("the executor", "executor.cpp"), ctypes.c_char_p
    loaded.fused_execute.argtypes = (words, words, ctypes.c_int64, ctypes.c_void_p)
    loaded.fused_execute_timed.argtypes = (*loaded.fused_execute.argtypes, ctypes.c_void_p)
    loaded.fused_complaint.restype = ctypes.c_char_p
    return loaded


def _is_plain_cpu(backend: Backend) -> bool:
    """Its context is the same for every call, since it has no stream."""
    return isinstance(backend, cpu.CpuBackend) and backend.replayable


def serves(device: torch.device) -> bool:
    """Whether the kernels that only the runtime has can run on a device."""
    backend = settings.backend_for(device)
    if device != _CPU or backend is None or not _is_plain_cpu(backend):
        return False
    try:
        library()
    except KernelUnavailableError as error:
        if settings.kernels_required():
            raise
        backend.warn_once(error)
        return False
    return True


def can_run(launch: Launch) -> bool:
    """Other launches go through their backend."""
    backend, plan = launch.backend, launch.plan
    if len(plan.words) > _MAX_WORDS:
        return False
    if not _is_plain_cpu(backend):
        return backend.replayable
    return not backend.library(plan.kernel).workspace_bytes(plan)


def on_stream(launches: Sequence[Launch]) -> Callable[..., int] | None:
    """Calls a form of `fused_execute` with a GPU's context of the moment. None for the CPU."""
    backend, first = launches[0].backend, launches[0].operands[0]
    if _is_plain_cpu(backend):
        return None
    device = first.buffer.device if isinstance(first, View) else first.device
    # Launches on one stream run in turn, so they share their scratch memory.
    size = max(backend.library(each.plan.kernel).workspace_bytes(each.plan) for each in launches)

    def call(execute: Callable[..., int], *arguments: object) -> int:
        context = backend.context(device)
        if size:
            workspace = torch.empty(size, dtype=torch.uint8, device=device)
            context.workspace = workspace.data_ptr()
        with backend.guard(device):
            return execute(*arguments, 1, ctypes.addressof(context))

    return call


def program(launches: Sequence[Launch], locate: Callable[[View], tuple[int, int]]) -> list[int]:
    """The words that `fused_execute` runs. `locate` gives a view's base, by number, and offset."""
    words: list[int] = []
    for launch in launches:
        args, relocations = list(launch.plan.words), []
        for pointer, operand in zip(launch.plan.pointers, launch.operands, strict=True):
            if isinstance(operand, View):
                base, args[pointer.field] = locate(operand)
                relocations += [pointer.field, base]
            else:
                args[pointer.field] = torch_compat.read_address(operand)
        run = ctypes.cast(launch.backend.library(launch.plan.kernel).run, ctypes.c_void_p)
        words += [run.value or 0, len(args), len(relocations) // 2, *args, *relocations]
    return [*words, 0, 0, 0]


def single_launches(encoded: bytes) -> Iterator[bytes]:
    """An encoded program, cut into programs of one launch each."""
    start = 0
    while (header := struct.unpack_from("3q", encoded, start))[0]:
        end = start + 8 * (3 + header[1] + 2 * header[2])
        yield encoded[start:end] + encode([0, 0, 0])
        start = end


class ProgramTemplate:
    """A program with gaps. Call it with the values of `symbols` to have it encoded."""

    def __init__(self, words: Sequence[Any]) -> None:
        gaps = [index for index, word in enumerate(words) if isinstance(word, Size)]
        self.symbols = list(dict.fromkeys(words[gap].name for gap in gaps))
        self._words = np.array(list(map(value_of, words)), np.int64)
        self._gaps = np.array(gaps, np.intp)
        self._choices = np.array([self.symbols.index(words[gap].name) for gap in gaps], np.intp)

    def __call__(self, *values: int) -> bytes:
        words = self._words.copy()
        words[self._gaps] = np.array(values, np.int64)[self._choices]
        return words.tobytes()


def encode(words: Sequence[int]) -> bytes:
    return struct.pack(f"{len(words)}q", *words)
