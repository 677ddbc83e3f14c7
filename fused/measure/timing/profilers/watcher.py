"""One side of a profile: each request watches a call or a few, in one of several ways."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from typing import Any

from ..timer import Call
from .functions import new_profiler, own_times
from .names import Names, enter
from .ops import OpWatcher
from .stacks import StackTracer


def watch_process(view: str) -> Callable[[], dict[str, Any]]:
    """Watch all that this thread does from now on. Returns what stops, and says what was seen."""
    names, profiler = Names(), new_profiler()
    tracer = StackTracer(in_bytes=view == "allocations")

    def finish() -> dict[str, Any]:
        profiler.disable()
        tracer.stop()
        seen: dict[str, Any] = {"stacks": tracer.tree(names), "is_whole": tracer.is_whole}
        if view == "times":
            seen = {"times": own_times(profiler, names, 1)}
        return {**seen, "functions": names.take_descriptions()}

    (profiler.enable if view == "times" else tracer.start)()
    return finish


class CallWatcher:
    def __init__(self, fresh_call: Callable[[], Call | None]) -> None:
        """`fresh_call` does whatever setting up a call needs, which is not watched."""
        self._fresh_call = fresh_call
        self._names = Names()
        self._ops = OpWatcher(self._names)

    def watch(self, view: str, calls: int = 1) -> dict[str, Any]:
        """`view` is times, stacks, allocations, sites or ops. Only times takes several `calls`."""
        collecting = gc.isenabled()
        gc.disable()  # As it is while a case is timed.
        try:
            seen = self._times(calls) if view == "times" else self._once(view)
        finally:
            if collecting:
                gc.enable()
        return {**seen, "functions": self._names.take_descriptions()}

    def _call(self) -> Call:
        if (call := self._fresh_call()) is None:
            raise ValueError("the case can be called only once")
        return call

    def _times(self, calls: int) -> dict[str, Any]:
        profiler = new_profiler()
        for _ in range(calls):
            profiler.runcall(enter, self._call())
        return {"times": own_times(profiler, self._names, calls)}

    def _watch_ops(self, view: str) -> dict[str, Any]:
        try:
            return {view: (self._ops.sites if view == "sites" else self._ops.times)(self._call())}
        except (ImportError, AttributeError, RuntimeError) as error:
            # This torch lacks that profiler, or the case runs one itself.
            return {view: [], "note": f"Torch's ops could not be watched: {error}"[:200]}

    def _once(self, view: str) -> dict[str, Any]:
        if view in ("sites", "ops"):
            return self._watch_ops(view) if "torch" in sys.modules else {view: []}
        call, tracer = self._call(), StackTracer(in_bytes=view == "allocations")
        tracer.start()
        try:
            enter(call)
        finally:
            tracer.stop()
        return {"stacks": tracer.tree(self._names), "is_whole": tracer.is_whole}
