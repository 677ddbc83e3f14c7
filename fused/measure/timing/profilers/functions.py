"""Each function's own time and its count of calls, from cProfile, less cProfile's own cost."""

from __future__ import annotations

import cProfile
import time
from collections import defaultdict
from typing import Any

from .names import Names

_TRIAL_CALLS, _TRIALS = 100, 3
# These only pass a call on to an op, so their time is native code's, and counts for their caller.
_WRAPPERS = ("torch.nn.functional.", "torch.functional.", "torch._tensor.", "torch._ops.")


def new_profiler() -> cProfile.Profile:
    """Native code is not listed, so its time stays with the Python function that called it."""
    return cProfile.Profile(builtins=False)


def own_times(profiler: cProfile.Profile, names: Names, calls: int) -> dict[str, list[float]]:
    """Seconds and calls by name, for each of the case's `calls`."""
    inside, outside = _cost_of_a_call()
    entries = _entries(profiler)
    seconds: dict[str, float] = defaultdict(float)
    counts: dict[str, int] = defaultdict(int)
    for entry in entries:
        name, callees = names.of(entry.code), entry.calls or ()
        made = sum(callee.callcount for callee in callees)
        seconds[name] += entry.inlinetime - inside * entry.callcount - outside * made
        counts[name] += entry.callcount
        for callee in () if name.startswith(_WRAPPERS) else callees:
            if (wrapper := names.of(callee.code)).startswith(_WRAPPERS):
                moved = callee.inlinetime - inside * callee.callcount
                seconds[name] += moved
                seconds[wrapper] -= moved
    return {name: [max(seconds[name], 0) / calls, n / calls] for name, n in counts.items()}


def _cost_of_a_call() -> tuple[float, float]:
    """What profiling adds to the callee and to the caller, at the machine's speed of the moment."""
    trials = []
    for _ in range(_TRIALS):
        profiler = new_profiler()
        start = time.perf_counter()
        _call_nothing()
        plain = time.perf_counter() - start
        profiler.runcall(_call_nothing)
        own = {entry.code: entry.inlinetime for entry in _entries(profiler)}
        trials.append((own[_nothing.__code__], own[_call_nothing.__code__] - plain))
    inside, outside = (max(min(each), 0) / _TRIAL_CALLS for each in zip(*trials, strict=True))
    return inside, outside


def _entries(profiler: cProfile.Profile) -> list[Any]:
    return [entry for entry in profiler.getstats() if not isinstance(entry.code, str)]


def _nothing() -> None:
    pass


def _call_nothing() -> None:
    for _ in range(_TRIAL_CALLS):
        _nothing()
