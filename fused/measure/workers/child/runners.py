"""Runs one asv benchmark a turn at a time, with asv's meaning for each kind."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import re
import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any

from asv_runner.benchmarks.peakmem import PeakMemBenchmark
from asv_runner.benchmarks.time import TimeBenchmark
from asv_runner.benchmarks.timeraw import TimerawBenchmark

from ...timing.timer import TURN_SECONDS, calls_per_turn, wall_clock
from .suite import attribute


class Runner:
    """A benchmark that gives one value in a process: `track_`, `mem_` and plugins' kinds."""

    def __init__(self, benchmark: Any) -> None:
        self.benchmark = benchmark
        self.arguments = benchmark._build_params()

    def warm_up(self, slow: bool) -> int | None:
        """The number of calls that suits a turn, or None if there can only be one turn.

        `slow` says that one call is already known to fill a turn.
        """
        return None

    def turn(self, number: int) -> float:
        value = self.benchmark.do_run()
        if isinstance(value, dict) and "samples" in value:
            value = statistics.median(value["samples"])
        if isinstance(value, str | bytes) or not hasattr(value, "__float__"):
            raise TypeError(f"{self.benchmark.name} returned {value!r:.60}, which is not a number")
        return float(value)


class TimeRunner(Runner):
    def __init__(self, benchmark: Any) -> None:
        super().__init__(benchmark)
        function = benchmark.func
        self.call = partial(function, *self.arguments) if self.arguments else function
        # As in asv, a call may use up what its setup made.
        hooks = bool(benchmark._setups or benchmark._teardowns)
        self.fresh_state = hooks and attribute(benchmark, "setup_per_call", True)

    def warm_up(self, slow: bool) -> int | None:
        benchmark = self.benchmark
        if benchmark.warmup_time == 0 and benchmark.number == 1 and benchmark.repeat == 1:
            return None  # It times a first call, and a process has only one of those.
        deadline = time.perf_counter() + benchmark.warmup_time
        while time.perf_counter() < deadline:
            self.run(1)
        if slow:
            self.run(1)
            return 1
        return calls_per_turn(self._wall_time, TURN_SECONDS / 2)

    def turn(self, number: int) -> float:
        if number >= 4:
            self.run(1)  # Refills the caches that the other side has just used.
        return self.run(number) / number

    def run(self, number: int) -> float:
        stopwatch = wall_clock(clock=self.benchmark.timer)
        if not self.fresh_state:
            return stopwatch(self.call, number)
        total = 0.0
        for _ in range(number):
            self.benchmark.redo_setup()
            total += stopwatch(self.call, 1)
        return total

    def _wall_time(self, number: int) -> float:
        """Setup included, and on the real clock whatever the benchmark's own timer counts."""
        start = time.perf_counter()
        self.run(number)
        return time.perf_counter() - start


class RawRunner(Runner):
    """`timeraw_`, where each turn is a new interpreter."""

    def warm_up(self, slow: bool) -> int:
        self.turn(1)
        return 1

    def turn(self, number: int) -> float:
        repeats = max(self.benchmark.number, 1)
        return float(self.benchmark._get_timer(*self.arguments).timeit(repeats) / repeats)


class PeakRunner(Runner):
    """`peakmem_`, as the call's own growth in resident memory where Linux can tell it.

    The whole process's peak, which asv gives, hides anything smaller than the setup's.
    """

    def turn(self, number: int) -> float:
        gc.collect()
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)  # Or the call could reuse what the setup freed.
        try:
            Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        except OSError:
            return super().turn(number)
        before = _status_bytes("VmRSS")
        self.benchmark.func(*self.arguments)
        return max(_status_bytes("VmHWM") - before, 0)


def runner_for(benchmark: Any) -> Runner:
    kinds = (
        (TimerawBenchmark, RawRunner),
        (TimeBenchmark, TimeRunner),
        (PeakMemBenchmark, PeakRunner),
    )
    return next((run for kind, run in kinds if isinstance(benchmark, kind)), Runner)(benchmark)


def _status_bytes(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0])
