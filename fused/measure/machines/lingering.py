"""Keeps fork parents from one task of a cluster's worker to the next, but not for ever."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from fused.measure.workers.parents import ForkParents

# A client that was killed cannot say that it has no more tasks.
_IDLE_SECONDS = 60
_idle: dict[ForkParents, threading.Timer] = {}
_lock = threading.Lock()


@contextmanager
def lingering_parents() -> Iterator[ForkParents]:
    """For this thread alone, until the block ends."""
    parents = _take_idle() or ForkParents()
    try:
        yield parents
    finally:
        timer = threading.Timer(_IDLE_SECONDS, close_idle_parents)
        timer.daemon = True
        with _lock:
            _idle[parents] = timer
            timer.start()


def close_idle_parents() -> None:
    while parents := _take_idle():
        parents.close()


def _take_idle() -> ForkParents | None:
    with _lock:
        if not _idle:
            return None
        parents, timer = _idle.popitem()
    timer.cancel()
    return parents
