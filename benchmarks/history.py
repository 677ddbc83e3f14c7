"""The asv adapter. It runs today's cases against the `fused` of any commit."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import torch

# Tracing and backward passes import this, which takes seconds. Here all processes share it.
import torch._dynamo

from .case import CONTROL, FUSED, UnavailableError, installed_ops
from .catalogue import select, tracked
from .check import checked_call
from .gpu import GpuStopwatch, current_gpu
from .memory import probe_memory
from .process import CPU, settle_allocator

_CASES = {case.name: case for case in tracked()}
# Each op's forward and backward kernels, at a size where they outweigh their launches.
_GPU_CASES = {case.name: case for case in select("sweep 8192x1024 float32 backward")}

# Now, rather than in each case's process. The first commits have no ops, and each case says so.
with suppress(ImportError, UnavailableError):
    installed_ops()


@cache
def _ready(name: str, impl: str, device: str = "cpu") -> Callable[[], object]:
    """Cached, because asv runs `setup` again before every timed call."""
    settle_allocator()
    try:
        if device == "cuda":
            return checked_call(_GPU_CASES[name], impl, current_gpu())
        return checked_call(_CASES[name], impl, CPU)
    except UnavailableError as reason:
        raise NotImplementedError(str(reason)) from None  # How asv spells a skip.


class Latency:
    # Raise a version only when old values stop being comparable: asv then drops them.
    version = "1"
    params = (list(_CASES), [FUSED, CONTROL])
    param_names = ("case", "impl")
    rounds = 2
    repeat = (10, 100, 0.2)
    warmup_time = 0.02
    setup_per_call = False  # Lets `fused compare` time many calls to a turn.

    def setup(self, case: str, impl: str) -> None:
        self.call = _ready(case, impl)

    def time_call(self, case: str, impl: str) -> None:
        self.call()


class _OnGpu:
    """Its clock advances only by what the stopwatch gives, which leaves out the cache flush.

    The parameters are the same on every machine, and without a GPU each is a skip.
    """

    version = "1"
    param_names = ("case", "impl", "device")
    rounds = 2
    number = 1
    repeat = (10, 100, 0.2)
    warmup_time = 0.0
    setup_per_call = False
    elapsed = 0.0

    def timer(self) -> float:
        return self.elapsed

    def setup(self, case: str, impl: str, device: str) -> None:
        self.call = _ready(case, impl, device)
        self.stopwatch = _gpu_stopwatch()


@cache
def _gpu_stopwatch() -> GpuStopwatch:
    return GpuStopwatch(current_gpu())


class GpuKernels(_OnGpu):
    params = (list(_GPU_CASES), [FUSED, CONTROL], ["cuda"])

    def time_call(self, case: str, impl: str, device: str) -> None:
        self.elapsed += self.stopwatch(self.call).kernels


class GpuLaunch(_OnGpu):
    params = (list(_GPU_CASES), [FUSED], ["cuda"])

    def time_call(self, case: str, impl: str, device: str) -> None:
        self.elapsed += self.stopwatch(self.call).launch


class Memory:
    version = "1"
    params = (list(_CASES),)
    param_names = ("case",)

    def setup(self, case: str) -> None:
        self.call = _ready(case, FUSED)

    def track_peak_bytes(self, case: str) -> int:
        return probe_memory(self.call).peak_bytes

    def track_allocations(self, case: str) -> int:
        return probe_memory(self.call).allocations

    track_peak_bytes.unit = "bytes"  # type: ignore[attr-defined]
    track_allocations.unit = "allocations"  # type: ignore[attr-defined]


class Environment:
    version = "1"
    unit = "version"

    def track_version_torch(self) -> int:
        """2.13.0 is 21300. asv does not record it, since torch is borrowed, not installed."""
        major, minor, patch = map(int, re.findall(r"\d+", torch.__version__)[:3])
        return major * 10_000 + minor * 100 + patch
