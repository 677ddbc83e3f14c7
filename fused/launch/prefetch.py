"""Brings scattered objects into the cache together.

A model's weights push everything else out, and Python would then wait for each object in turn.
"""

import ctypes
import functools
import struct
from collections.abc import Callable, Iterable

from fused.launch import cpu
from fused.launch.errors import KernelUnavailableError

_LINE = 64
# Fewer than this belong to a model that is too small to evict them.
_FEWEST_LINES = 200


@functools.cache
def _function() -> Callable[[bytes, int], None] | None:
    try:
        path = cpu.build_helper("the prefetcher", "prefetch.cpp")
        function = ctypes.PyDLL(str(path)).fused_prefetch
    except (KernelUnavailableError, OSError):
        return None  # It is only a hint, and the kernels report a missing compiler.
    function.argtypes, function.restype = (ctypes.c_char_p, ctypes.c_int64), None
    return function


def prefetcher(ranges: Iterable[tuple[int, int]]) -> Callable[[], None] | None:
    """For (address, bytes) pairs. None where it would not help."""
    lines = {
        line for start, size in ranges for line in range(start - start % _LINE, start + size, _LINE)
    }
    function = _function() if len(lines) >= _FEWEST_LINES else None
    packed = struct.pack(f"{len(lines)}q", *sorted(lines))
    return function and functools.partial(function, packed, len(lines))


def headers(*groups: Iterable[object]) -> list[tuple[int, int]]:
    """Where CPython keeps these objects' types, lengths and first fields."""
    return [(id(each), 32) for group in groups for each in group]
