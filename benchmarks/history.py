"""The asv adapter. It runs today's cases against the `fused` of any commit."""

import re
from collections.abc import Callable
from functools import cache

import torch

from .case import CONTROL, FUSED, UnavailableError
from .catalogue import tracked
from .check import checked_call
from .memory import probe_memory
from .process import CPU, settle_allocator

_CASES = {case.name: case for case in tracked()}


@cache
def _ready(name: str, impl: str) -> Callable[[], object]:
    """Cached, because asv runs `setup` again before every timed call."""
    settle_allocator()
    try:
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
