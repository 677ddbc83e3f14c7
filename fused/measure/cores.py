"""Chooses the cores that both sides of a pair run on."""

import os
import sys
import time
from pathlib import Path

_WATCH_SECONDS = 0.05


def idlest_cores(count: int) -> list[int]:
    """Empty where processes cannot be pinned."""
    if sys.platform != "linux":
        return []
    before = _idle_ticks()
    time.sleep(_WATCH_SECONDS)
    after = _idle_ticks()
    # On a tie the highest wins, since core 0 takes most interrupts.
    allowed = sorted(os.sched_getaffinity(0), reverse=True)
    return sorted(allowed, key=lambda core: before.get(core, 0) - after.get(core, 0))[:count]


def _idle_ticks() -> dict[int, int]:
    try:
        lines = [line.split() for line in Path("/proc/stat").read_text().splitlines()]
    except OSError:
        return {}
    return {
        int(name[3:]): int(ticks[3]) + int(ticks[4])
        for name, *ticks in lines
        if name.startswith("cpu") and name[3:].isdigit()
    }
