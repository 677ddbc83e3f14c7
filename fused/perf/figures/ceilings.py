"""Measures what this machine can do at best, for the roofline. It needs numpy, not torch."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import numpy as np
from threadpoolctl import threadpool_limits

_MEMORY_BYTES = 256 * 2**20  # beyond any cache that a few cores can fill
_CACHE_BYTES = 256 * 2**10  # fits a core's second-level cache
_MATRIX = 512


@dataclass(frozen=True)
class Ceilings:
    """A machine's limits, for `roofline`.

    Args:
        memory: Bytes read and written a second.
        flops: Operations in float32 a second.
        cache: Like `memory`, for data that stays in the cache.

    Example:
        >>> ceilings = fused.perf.figures.Ceilings(memory=20e9, flops=100e9)
    """

    memory: float
    flops: float
    cache: float | None = None


@cache
def measure_ceilings(threads: int = 1) -> Ceilings:
    """The best of a few copies and matrix products. It takes a second or two, once."""
    matrix = np.ones((_MATRIX, _MATRIX), np.float32)
    with threadpool_limits(threads):
        flops = 2 * _MATRIX**3 / _fastest(lambda: matrix @ matrix)
    # Cores do not share the cache that is measured, so theirs add up.
    in_cache = threads * _bandwidth(_CACHE_BYTES, 1, repeats=200)
    return Ceilings(_bandwidth(_MEMORY_BYTES // threads, threads, repeats=1), flops, in_cache)


def _bandwidth(size: int, threads: int, repeats: int) -> float:
    buffers = [(np.ones(size, np.uint8), np.ones(size, np.uint8)) for _ in range(threads)]

    def copy(pair: tuple[np.ndarray, np.ndarray]) -> None:
        for _ in range(repeats):
            np.copyto(*pair)  # releases the interpreter's lock

    with ThreadPoolExecutor(threads) as pool:
        return 2 * size * threads * repeats / _fastest(lambda: list(pool.map(copy, buffers)))


def _fastest(work: Callable[[], object]) -> float:
    """Many short tries, so that on a busy machine one of them goes undisturbed."""
    times: list[float] = []
    while len(times) < 5 or sum(times) < 0.3:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
