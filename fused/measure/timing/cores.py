"""Chooses the cores that both sides of a pair run on."""

import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_WATCH_SECONDS = 0.05
_KEPT_SECONDS = 2.0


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


class CoreChoice:
    """Finding the idlest cores takes as long as a short pair, so the choice stands for a while."""

    def __init__(self, count: int) -> None:
        self._count, self._chosen_at = count, -math.inf
        self._cores: list[int] = []

    def cores(self) -> list[int]:
        if time.monotonic() - self._chosen_at > _KEPT_SECONDS:
            self._cores, self._chosen_at = idlest_cores(self._count), time.monotonic()
        return self._cores


@contextmanager
def pinned(cores: list[int]) -> Iterator[None]:
    """Keep the calling thread on these cores for a while."""
    if not cores or sys.platform != "linux":
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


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
