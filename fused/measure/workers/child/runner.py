"""Runs one case, which is already set up, a turn at a time."""

from __future__ import annotations

import functools
import inspect
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from ...timing.memory import MemoryUse, memory_use
from ...timing.timer import TURN_SECONDS, Call, calls_per_turn, wall_clock


class Runner(ABC):
    def warm_up(self, slow: bool) -> int | None:
        """The number of calls that suits a turn, or None if there can only be one turn.

        `slow` says that one call is already known to fill a turn.
        """
        return None

    @abstractmethod
    def turn(self, number: int) -> float: ...

    def fresh_call(self) -> Call | None:
        """One more call, set up and ready, to be watched after the turns. None if there is none."""
        return None

    def tensor_memory(self) -> MemoryUse | None:
        call = self.fresh_call() if "torch" in sys.modules else None
        return memory_use(call) if call else None

    def watcher(self) -> Callable[[str, int], dict[str, Any]]:
        """What profiles further calls, given a view and their number."""
        from ...timing.profilers.watcher import CallWatcher  # Most workers never need it.

        return CallWatcher(self.fresh_call).watch


class CallTimer(Runner):
    """Times a callable. `renew` runs, untimed, before each call that uses up what it made."""

    def __init__(
        self,
        call: Call,
        clock: Callable[[], float] = time.perf_counter,
        renew: Callable[[], Call] | None = None,
    ) -> None:
        self.call, self.renew = call, renew
        self._stopwatch = wall_clock(clock=clock)
        self._is_async = is_async(call)

    def warm_up(self, slow: bool) -> int | None:
        if slow:
            self.run(1)
            return 1
        return calls_per_turn(self._wall_time, TURN_SECONDS / 2)

    def turn(self, number: int) -> float:
        if number >= 4:
            self.run(1)  # Refills the caches that the other side has just used.
        return self.run(number) / number

    def fresh_call(self) -> Call | None:
        call = self.renew() if self.renew else self.call
        return awaiting(call)

    def run(self, number: int) -> float:
        if self.renew is None:
            return self._time(self.call, number)
        return sum(self._time(self.renew(), 1) for _ in range(number))

    def _time(self, call: Any, number: int) -> float:
        if not self._is_async:
            return self._stopwatch(call, number)

        async def many() -> None:
            for _ in range(number):
                await call()

        # One pass through the loop for them all, since it costs more than a small coroutine.
        return self._stopwatch(awaiting(many), 1)

    def _wall_time(self, number: int) -> float:
        """Setup included, and on the real clock whatever the benchmark's own timer counts."""
        start = time.perf_counter()
        self.run(number)
        return time.perf_counter() - start


def is_async(function: Any) -> bool:
    """Even behind a decorator that returns its coroutine."""
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.iscoroutinefunction(function)


def awaiting(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function or, for an `async def`, one that runs it to its end."""
    if not is_async(function):
        return function

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        return _event_loop().run_until_complete(function(*args, **kwargs))

    return run


@functools.cache
def _event_loop() -> Any:
    """One for the process, since what a setup makes may be bound to it."""
    import asyncio

    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    return loop
