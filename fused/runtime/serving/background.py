"""One thread that does, in turn, whatever a live call must not wait for.

It runs only while there are jobs. Callers take no lock here, so neither an interruption nor a fork
can leave one held.
"""

import atexit
import ctypes
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

from fused.runtime.serving import child

_POLL_SECONDS = 0.005
_LONGEST_PAUSE_SECONDS = 0.05  # of a caller, while its job notes the model's state
# A model's own code lets go of the interpreter at every op, and would wait 5 ms to get it back.
_TURN_SECONDS, _REST_SECONDS, _LIVE_SECONDS = 0.0005, 0.001, 0.5
_numbers = itertools.count()


@dataclass(eq=False)
class Job:
    run: Callable[["Job"], None]
    owner: object  # the module that it is for
    not_before: float = 0
    needs_the_caller: bool = False  # Only `wait` runs it, on its own thread.
    number: int = field(default_factory=lambda: next(_numbers))
    has_seen_the_model: bool = False


class _Worker:
    def __init__(self) -> None:
        self.jobs: dict[Hashable, Job] = {}
        self.running: Job | None = None
        self.thread: threading.Thread | None = None
        self.waiters: dict[object, Callable[[Job], bool]] = {}  # each with the jobs that it wants
        self.last_live_call = 0.0
        self.is_ending = False
        self._busy, self._turn_ends = threading.Lock(), 0.0

    def wake(self) -> None:
        if not self._busy.locked() and not self.is_ending:
            threading.Thread(target=self._work, name="fused", daemon=True).start()

    def _pending(self) -> list[tuple[Hashable, Job]]:
        return [entry for entry in self.jobs.copy().items() if not entry[1].needs_the_caller]

    def _work(self) -> None:
        while self._pending() and not self.is_ending and self._busy.acquire(blocking=False):
            try:
                self.thread = threading.current_thread()
                self._take_one()
            finally:
                self.running = None
                self._busy.release()

    def _take_one(self) -> None:
        pending, now = self._pending(), time.monotonic()
        due = [e for e in pending if any(wants(e[1]) for wants in self.waiters.copy().values())]
        due += [entry for entry in pending if entry[1].not_before <= now]
        if not due:
            time.sleep(10 * _POLL_SECONDS)
            return
        key, self.running = due[0]
        if job := self.jobs.pop(key, None):
            # Its first turn is as long as its caller pauses, so that it can note the model's state.
            self.running, self._turn_ends = job, now + _LONGEST_PAUSE_SECONDS
            # Held here: if it removes itself during a collection, Python 3.11 still calls it once.
            give_way = self._give_way
            sys.setprofile(give_way)
            try:
                job.run(job)
            finally:
                sys.setprofile(None)
                job.has_seen_the_model = True

    def _give_way(self, *_: Any) -> None:
        if (now := time.monotonic()) > self._turn_ends:
            if now - self.last_live_call > _LIVE_SECONDS and self.waiters:
                sys.setprofile(None)
            elif now - self.last_live_call < _LIVE_SECONDS:
                time.sleep(_REST_SECONDS)
            self._turn_ends = time.monotonic() + _TURN_SECONDS


_worker = _Worker()


def submit(key: Hashable, job: Job) -> None:
    """It takes the place of a job with that key. If it can start at once, the caller pauses.

    That lets the job see the model as the call did, and fork while this thread holds no lock.
    """
    is_first = _worker.running is None and not _worker.jobs and not job.needs_the_caller
    if earlier := _worker.jobs.get(key):
        job.number, job.not_before = earlier.number, earlier.not_before
    _worker.jobs[key] = job
    _worker.wake()
    if threading.current_thread() is not _worker.thread:
        now = _worker.last_live_call = time.monotonic()
        is_first &= job.not_before <= now
        while (
            is_first
            and not job.has_seen_the_model
            and time.monotonic() < now + _LONGEST_PAUSE_SECONDS
        ):
            time.sleep(_POLL_SECONDS / 5)


def _jobs_of(is_wanted: Callable[[Job], bool]) -> list[Job]:
    # In the order in which a job moves, and it may give rise to another.
    jobs = [*_worker.jobs.copy().values(), _worker.running, *_worker.jobs.copy().values()]
    return [job for job in jobs if job is not None and is_wanted(job)]


def count(owner: object) -> int:
    return len(set(_jobs_of(lambda job: job.owner is owner)))


def is_idle() -> bool:
    return not _jobs_of(lambda _: True)


def has(key: Hashable) -> bool:
    return key in _worker.jobs


def cancel(owners: Collection[int]) -> None:
    """By the ids of their owners. A job that has begun goes on."""
    for key, job in _worker.jobs.copy().items():
        if id(job.owner) in owners:
            _worker.jobs.pop(key, None)


def wait(owners: Collection[int]) -> None:
    """For the jobs that these owners have so far, and for those that take over their numbers."""
    last, token = next(_numbers), object()

    def is_wanted(job: Job) -> bool:
        return job.number < last and id(job.owner) in owners

    try:
        _worker.waiters[token], _worker.last_live_call = is_wanted, 0
        while _jobs_of(is_wanted):
            _worker.wake()
            for key, job in _worker.jobs.copy().items():
                if job.needs_the_caller and is_wanted(job) and key in _worker.jobs:
                    _worker.jobs.pop(key).run(job)
            time.sleep(_POLL_SECONDS)
    finally:
        _worker.waiters.pop(token, None)


@atexit.register
def _stop() -> None:
    """A thread that is inside torch while the interpreter ends would abort the process."""
    _worker.is_ending = True
    if _worker.running is not None and (thread := _worker.thread) and thread.ident:
        identity = ctypes.c_ulong(thread.ident)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(identity, ctypes.py_object(SystemExit))
        child.kill_all()
        # An op must be seen to its end, however long it takes. The compiler need not be.
        while (frame := sys._current_frames().get(thread.ident)) is not None:
            if frame.f_globals.get("__name__") in ("selectors", "subprocess"):
                return
            thread.join(_POLL_SECONDS)


def _start_afresh() -> None:
    """A forked process has no such thread. Its own calls ask again for what they need."""
    global _worker
    _worker = _Worker()


os.register_at_fork(after_in_child=_start_afresh)
