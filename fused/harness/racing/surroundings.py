"""What a contender can do to the process: leave work to a thread, or change what others run."""

import sys
import threading
from collections.abc import Iterator
from inspect import isbuiltin, isroutine
from pathlib import Path
from typing import Any

from fused.measure.timing.background import thread_cpu_seconds
from fused.measure.timing.meter import REAL

_LONGEST_WAIT, _FIRST_WAIT, _PAUSE = 2.0, 0.05, 1e-4
_WATCHED = (
    "fused.checking.",
    "fused.harness.racing.",
    "fused.measure.timing.timer",
    "fused.perf.comparison.",
)


class OtherThreads:
    """Python's only. Native pools spin after a call, and that is no work of the caller's."""

    def __init__(self) -> None:
        self._earlier = set(threading.enumerate())
        self._ignored = {threading.current_thread()}
        self.never_rests = False  # one that was started during the race
        self.wait(_FIRST_WAIT)

    def wait(self, longest: float | None = None) -> float:
        """The seconds that they went on working for. One that outlasts the wait is given up on."""
        started = last_seen = REAL.now()
        while busy := self._busy():
            last_seen = REAL.now()
            if last_seen - started > (longest or _LONGEST_WAIT):
                self._ignored |= busy
                self.never_rests |= not busy <= self._earlier
            REAL.sleep(_PAUSE)
        return float(last_seen - started)

    def _busy(self) -> set[threading.Thread]:
        used = {t: thread_cpu_seconds(t) for t in threading.enumerate() if t not in self._ignored}
        # One that waits for the GIL is asleep, but gets it while its state is read.
        return {
            t for t, before in used.items() if _is_runnable(t) or thread_cpu_seconds(t) != before
        }


def _is_runnable(thread: threading.Thread) -> bool:
    try:
        status = Path(f"/proc/self/task/{thread.native_id}/stat").read_bytes()
    except OSError:
        return False
    return status.rpartition(b")")[2].split()[:1] == [b"R"]


class Functions:
    """The clocks, torch's ops and our own checks, as they were before any contender ran."""

    def __init__(self) -> None:
        self._saved = list(_watched())

    def restore(self) -> list[str]:
        """The names of those that had been replaced."""
        replaced = []
        for module, name, function in self._saved:
            if vars(module).get(name) is not function:
                setattr(module, name, function)
                replaced.append(f"{module.__name__}.{name}")
        return replaced


def _watched() -> Iterator[tuple[Any, str, object]]:
    # torch.compile wraps some of torch's Python functions when it is first used.
    kinds: dict[str, Any] = {
        "time": isbuiltin,
        "torch": isbuiltin,
        "torch.nn.functional": isroutine,
    }
    kinds |= {name: isroutine for name in list(sys.modules) if name.startswith(_WATCHED)}
    for name, is_watched in kinds.items():
        if module := sys.modules.get(name):
            yield from ((module, key, f) for key, f in list(vars(module).items()) if is_watched(f))
    if cuda := sys.modules.get("torch.cuda"):
        yield cuda, "synchronize", cuda.synchronize
