"""Decides which cases get a process pair in the next sweep, and for how long."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fused.measure.timing.deadline import Deadline
from fused.perf.comparison.model import Row
from fused.perf.comparison.sequential import LOOKS, Evidence, Rule, looks_changed

_SECONDS_PER_CASE = 4.0
_LEAST_DEFAULT = 60.0
_LEAST_PATIENCE = 5.0
# Every case gets this many pairs before any is preferred, and despite the default budget.
_FIRST_PAIRS = LOOKS[1]
# A quick case is limited by the luck of each process, and a slow one by its count of rounds.
_USUAL_SECONDS, _USUAL_ROUNDS, _LONGEST_SECONDS = 0.04, 10, 1.0
_NOISY_SECONDS = 0.15
# How far the cases that look changed may run ahead of those that do not.
_LEAD = 3


class Budget(Deadline):
    """A limit that the user gave is hard. The default one bends for slow cases and for hangs."""

    def __init__(self, limit: float | None, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__(limit or _LEAST_DEFAULT, clock)
        self.is_hard = limit is not None

    def plan_for(self, cases: int) -> None:
        if not self.is_hard:
            self.limit = max(_SECONDS_PER_CASE * cases, _LEAST_DEFAULT)

    @property
    def patience(self) -> float:
        """The longest wait for a worker, so that one hang leaves time for the other cases."""
        return max(self.left / 2, _LEAST_PATIENCE) if self.is_hard else math.inf

    def refund(self, seconds: float) -> None:
        """For time that was no measurement: a case that failed, or one's first-use compiling."""
        if not self.is_hard:
            self.limit += seconds

    def allows(self, pairs: int, cost: float) -> bool:
        """Whether a case with this many pairs may have another, which will take `cost` seconds."""
        return cost < self.left or (not self.is_hard and pairs < _FIRST_PAIRS)


@dataclass
class Trial:
    """One case's progress through a comparison."""

    evidence: Evidence
    row: Row | None = None  # set once it is settled
    spent: float = 0
    last_cost: float = 0  # of its latest pair, setup included
    round_cost: float = 0  # of one round in that pair

    def charge(self, cost: float, budget: Budget) -> None:
        """Count the pair that has just been added to the evidence."""
        once_only = self.last_cost - cost
        if self.evidence.pairs == 2 and once_only > _LONGEST_SECONDS:
            budget.refund(once_only)
            self.spent -= once_only
        self.last_cost = cost
        self.spent += cost


def next_sweep(
    trials: Sequence[Trial], budget: Budget, rule: Rule, restart_cost: float
) -> list[Trial]:
    """Empty when the comparison is over."""
    chosen = [
        trial
        for trial in trials
        if not trial.row and budget.allows(trial.evidence.pairs, restart_cost + trial.last_cost)
    ]
    # A slow case waits once it has had several shares, or it would starve the quick ones.
    share = budget.limit / max(len(trials), 1)
    chosen = [t for t in chosen if t.spent < _LEAD * share or t.evidence.pairs < 2] or chosen
    suspects = [trial for trial in chosen if looks_changed(trial.evidence, rule)]
    lead = max((trial.evidence.pairs for trial in suspects), default=math.inf)

    def can_wait(trial: Trial) -> bool:
        # Only at a look: a pause chosen by the data anywhere else would be a look of its own.
        pairs = trial.evidence.pairs
        at_look = pairs >= _FIRST_PAIRS and pairs in LOOKS
        return at_look and lead < _LEAD * pairs and all(trial is not other for other in suspects)

    # Where imports are slow, a sweep for only a few cases wastes more than waiting saves.
    if sum(trial.last_cost for trial in chosen if can_wait(trial)) < restart_cost:
        return chosen
    return [trial for trial in chosen if not can_wait(trial)]


def seconds_of_turns(trial: Trial, budget: Budget, cases: int, restart_share: float) -> float:
    """For the trial's next pair. A tight budget shortens it, since few pairs prove nothing.

    `restart_share` is this pair's part of the time that its sweep took to import the suite.
    """
    wanted = max(_USUAL_SECONDS, _USUAL_ROUNDS * trial.round_cost, restart_share / 4)
    return min(wanted, _LONGEST_SECONDS, budget.limit / (cases * LOOKS[4]))


def longest_turns(budget: Budget, cases: int) -> float:
    """How long a pair whose rounds are noisy may go on."""
    return min(_NOISY_SECONDS, budget.limit / (cases * LOOKS[5]))
