"""Exact tensor memory, from the events of torch's allocator.

This file imports nothing from `fused`, and torch only when asked to measure: workers load it beside
any revision of any project.
"""

from __future__ import annotations

import gc
import importlib
import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import accumulate, chain
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class MemoryUse:
    peak_bytes: int  # the most that is held at once, outputs included and inputs not
    allocations: int

    @staticmethod
    def of(changes: list[int]) -> MemoryUse:
        return MemoryUse(max(accumulate(changes, initial=0)), sum(size > 0 for size in changes))


def memory_use(call: Callable[[], object]) -> MemoryUse:
    """Run `call` once, and count the tensors that it allocates, on the CPU and on CUDA.

    It returns their `peak_bytes` and the count of `allocations`.

    Args:
        call: Warm it up first, or buffers that it makes only once count too.

    Example:
        >>> fused.memory_use(lambda: torch.ones(1000))
        MemoryUse(peak_bytes=4000, allocations=1)
    """
    if not callable(call):
        raise TypeError(
            f"memory_use takes a callable, not a {type(call).__name__}; "
            "write `lambda: f(x)` where you have `f(x)`"
        )
    # A collection would free tensors at a moment that depends on all that ran before.
    collecting = gc.isenabled()
    gc.disable()
    try:
        with recording_allocations() as changes:
            call()
    finally:
        if collecting:
            gc.enable()
    return MemoryUse.of(changes)


def recording_allocations() -> AbstractContextManager[list[int]]:
    """Gives a list, which afterwards holds the size of each allocation and, negated, each free."""
    try:
        return _by_legacy_profiler(*legacy_profiler())
    except (ImportError, AttributeError):
        return _by_public_profiler(importlib.import_module("torch"))


def legacy_profiler(**options: bool) -> tuple[Callable[[], None], Callable[[], Any]]:
    """What starts it, and what stops it and returns each thread's events.

    It is deprecated, but the public profiler is slower and logs to stderr on every use.
    """
    torch = importlib.import_module("torch")
    legacy = importlib.import_module("torch.autograd.profiler_legacy")
    settings = legacy.profile(profile_memory=True, **options).config()
    start = torch.autograd._enable_profiler_legacy
    return lambda: start(settings), torch.autograd._disable_profiler_legacy


@contextmanager
def _by_legacy_profiler(start: Callable[[], None], stop: Callable[[], Any]) -> Iterator[list[int]]:
    changes: list[int] = []
    start()
    try:
        yield changes
    finally:
        by_thread = stop()
    if events := [each for each in chain(*by_thread) if str(each.kind()) == "memory_alloc"]:
        in_order = sorted(events, key=events[0].cpu_elapsed_us)
        changes += [each.cpu_memory_usage() + each.cuda_memory_usage() for each in in_order]


@contextmanager
def _by_public_profiler(torch: Any) -> Iterator[list[int]]:
    changes: list[int] = []
    on_cpu = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=on_cpu, profile_memory=True) as profiler:
        yield changes
    # Its events add allocations up by op, and only the trace keeps each.
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        trace = json.loads(Path(folder, "trace.json").read_bytes())["traceEvents"]
    timed = [(each["ts"], each["args"]["Bytes"]) for each in trace if each["name"] == "[memory]"]
    changes += [size for _, size in sorted(timed, key=lambda pair: pair[0])]
