"""Exact memory use of one call, from the events of torch's allocator."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, chain

import torch
from torch.autograd import profiler_legacy


@dataclass(frozen=True)
class MemoryUse:
    # The most that the call holds at once, its outputs included and its inputs not.
    peak_bytes: int
    allocations: int


def probe_memory(call: Callable[[], object]) -> MemoryUse:
    """Run `call` once. Warm it first, or one-off buffers count too."""
    # The plain event recorder: Kineto, the default one, logs to stderr on every use.
    torch.autograd._enable_profiler_legacy(profiler_legacy.profile(profile_memory=True).config())
    try:
        call()
    finally:
        threads = torch.autograd._disable_profiler_legacy()
    events = [event for event in chain(*threads) if str(event.kind()) == "memory_alloc"]
    if events:
        events.sort(key=events[0].cpu_elapsed_us)  # Each thread keeps a list of its own.
    changes = [event.cpu_memory_usage() + event.cuda_memory_usage() for event in events]
    return MemoryUse(max(accumulate(changes, initial=0)), sum(change > 0 for change in changes))
