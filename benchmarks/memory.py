"""`fused.memory_use` for asv, which has to measure every commit with the same code."""

import importlib
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, chain
from pathlib import Path

import torch


@dataclass(frozen=True)
class MemoryUse:
    # The most that the call holds at once, its outputs included and its inputs not.
    peak_bytes: int
    allocations: int


def probe_memory(call: Callable[[], object]) -> MemoryUse:
    """Run `call` once. Warm it first, or one-off buffers count too."""
    changes = _by_legacy_profiler(call)
    if changes is None:
        changes = _by_public_profiler(call)
    return MemoryUse(max(accumulate(changes, initial=0)), sum(change > 0 for change in changes))


def _by_legacy_profiler(call: Callable[[], object]) -> list[int] | None:
    """None if torch has dropped it. It is preferred since Kineto logs to stderr on every use."""
    try:
        legacy = importlib.import_module("torch.autograd.profiler_legacy")
        stop = torch.autograd._disable_profiler_legacy
        torch.autograd._enable_profiler_legacy(legacy.profile(profile_memory=True).config())
    except (ImportError, AttributeError):
        return None
    try:
        call()
    finally:
        threads = stop()
    events = [event for event in chain(*threads) if str(event.kind()) == "memory_alloc"]
    if events:
        events.sort(key=events[0].cpu_elapsed_us)  # Each thread keeps a list of its own.
    return [event.cpu_memory_usage() + event.cuda_memory_usage() for event in events]


def _by_public_profiler(call: Callable[[], object]) -> list[int]:
    """Only its trace keeps single allocations: its events add them up by op."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        call()
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        profile.export_chrome_trace(str(trace))
        events = json.loads(trace.read_bytes())["traceEvents"]
    changes = [event for event in events if event.get("name") == "[memory]"]
    return [event["args"]["Bytes"] for event in sorted(changes, key=lambda event: event["ts"])]
