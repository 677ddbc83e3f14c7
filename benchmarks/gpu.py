"""Timing on a GPU: the kernels' time from CUDA events, apart from the time to launch them."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from .case import UnavailableError

# Clock cycles for which the GPU is kept busy: from about 0.1 ms to about half a second.
_SHORTEST_HOLD, _LONGEST_HOLD = 200_000, 1_000_000_000


def current_gpu() -> torch.device:
    if not torch.cuda.is_available():
        reason = "sees no GPU" if torch.version.cuda else "was built without CUDA"
        raise UnavailableError(f"torch {torch.__version__} {reason}")
    return torch.device("cuda", torch.cuda.current_device())


@dataclass(frozen=True)
class GpuTime:
    kernels: float  # seconds on the GPU, from the call's first kernel to its last
    launch: float  # seconds that the host spent queueing them


class GpuStopwatch:
    """Times one call at a time, starting from an L2 cache that holds none of its data.

    The GPU is kept busy until the whole call is queued. Otherwise it would wait for Python between
    the two events, and a short kernel's time would be that of its launch.
    """

    def __init__(self, device: torch.device) -> None:
        cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        self._other_data = torch.zeros(cache_bytes, dtype=torch.float32, device=device)
        self._start, self._end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._hold = _SHORTEST_HOLD

    def __call__(self, call: Callable[[], object]) -> GpuTime:
        hold = self._hold
        while hold <= _LONGEST_HOLD:
            self._flush_and_hold(hold)
            self._start.record()
            began = time.perf_counter()
            call()
            launch = time.perf_counter() - began
            self._end.record()
            gpu_had_to_wait = self._start.query()
            self._end.synchronize()
            if not gpu_had_to_wait:
                # One slow launch must not lengthen every later hold.
                self._hold = max(_SHORTEST_HOLD, hold * 9 // 10)
                return GpuTime(self._start.elapsed_time(self._end) / 1000, launch)
            hold *= 2
        raise UnavailableError("the call waits for the GPU, so its kernels cannot be timed apart")

    def _flush_and_hold(self, cycles: int) -> None:
        # A read, of four times the cache: a write would leave lines for the call to write back.
        self._other_data.sum()
        if sleep := getattr(torch.cuda, "_sleep", None):
            sleep(cycles)
        else:  # Each read takes the GPU about as long as the shortest hold.
            for _ in range(cycles // _SHORTEST_HOLD):
                self._other_data.sum()
