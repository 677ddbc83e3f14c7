"""A limit on how long a run may take."""

import math
import time
from collections.abc import Callable

from fused.errors import IncompleteError


class OutOfTimeError(IncompleteError):
    def __init__(self, message: str = "the time ran out; raise --budget") -> None:
        super().__init__(message)


class Deadline:
    def __init__(self, seconds: float | None, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self._start = clock()
        self.limit = math.inf if seconds is None else seconds

    @property
    def spent(self) -> float:
        return self.clock() - self._start

    @property
    def left(self) -> float:
        return self.limit - self.spent

    def share(self, fraction: float) -> "Deadline":
        return Deadline(self.left * fraction, self.clock)

    def check(self) -> None:
        if self.left <= 0:
            raise OutOfTimeError
