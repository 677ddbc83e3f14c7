"""Shares a comparison's time among its cases."""

import math
import time
from collections.abc import Callable

from fused.perf.statistics_sequential import LOOKS

SECONDS_PER_CASE = 4.0
_LEAST_DEFAULT = 30.0
# Without a budget from the user, even a slow case gets enough pairs for a verdict.
_GUARANTEED_PAIRS = LOOKS[1]
_SHORTEST_SLICE, _FIRST_SLICE, _LONGEST_SLICE = 0.02, 0.1, 0.6
_LEAST_PATIENCE = 5.0


class Budget:
    """A limit that the user gave is hard. The default one bends for slow cases and for hangs."""

    def __init__(self, limit: float | None, clock: Callable[[], float] = time.monotonic) -> None:
        self.is_hard = limit is not None
        self.limit = limit or _LEAST_DEFAULT
        self.clock = clock
        self._start = clock()

    def plan_for(self, cases: int) -> None:
        if not self.is_hard:
            self.limit = max(SECONDS_PER_CASE * cases, _LEAST_DEFAULT)

    @property
    def spent(self) -> float:
        return self.clock() - self._start

    @property
    def left(self) -> float:
        return self.limit - self.spent

    @property
    def patience(self) -> float:
        """The longest wait for a worker, so that one hang leaves time for the other cases."""
        return max(self.left / 2, _LEAST_PATIENCE) if self.is_hard else math.inf

    def refund(self, seconds: float) -> None:
        """For time lost to a case that failed."""
        if not self.is_hard:
            self.limit += seconds

    def allows(self, pairs: int, cost: float) -> bool:
        """Whether a case with this many pairs may have another, which will take `cost` seconds."""
        return cost < self.left or (not self.is_hard and pairs < _GUARANTEED_PAIRS)

    def slice(self, open_cases: int, sweep: int) -> float:
        """Seconds of turns for one pair: few at first, and more for the cases that stay unclear."""
        sweeps_to_go = max(LOOKS[3] - sweep, LOOKS[1])
        # Starting processes, setting up and warming up take a share too.
        affordable = 0.6 * self.left / (open_cases * sweeps_to_go)
        wanted = _FIRST_SLICE * max(1, sweep / LOOKS[1])
        return max(_SHORTEST_SLICE, min(affordable, wanted, _LONGEST_SLICE))
