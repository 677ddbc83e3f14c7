"""The policy that judges a history's steps: which matter, whose they are, and whether they last."""

import math
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
import pandas as pd

from fused.perf.regressions.histories import HARDWARE, History, HistoryKey, circumstances
from fused.perf.regressions.levels import MIN_RUN, Floats
from fused.perf.regressions.steps import Step, shift, sides_of
from fused.text.units import format_change

# A change is undone once this little of it is left.
_REMNANT = 1 / 3


class Cause(StrEnum):
    COMMIT = "commit"
    MACHINE = "machine"
    DEPENDENCY = "dependency"
    BENCHMARK = "benchmark"  # its own code was edited
    CONTROLS = "controls"  # code that no commit touches moved with it
    CALENDAR = "calendar"  # it follows the date of the run, whichever commit was run


class State(StrEnum):
    OPEN = "open"
    RECOVERED = "recovered"
    RETIRED = "retired"  # it lasted until the case was last measured, some time ago


class Confidence(StrEnum):
    HIGH = "high"
    MEDIUM = "medium"
    LOW = "low"


_CAUSES = dict.fromkeys(("machine", "os", "ram", *HARDWARE), Cause.MACHINE)
_CAUSES["benchmark version"] = Cause.BENCHMARK


@dataclass(frozen=True)
class Change:
    """One step of one history. Commits are given by the table's `order`."""

    name: str
    machine: str
    unit: str
    order: int  # the first commit measured at the new level
    since: int  # the cause probably lies after this commit,
    until: int  # and no later than this one
    before: float
    after: float
    after_low: float  # a 95% interval for `after`
    after_high: float
    worse: bool
    confidence: Confidence
    cause: Cause
    detail: str  # what else changed at that point
    state: State
    recovered_at: int | None
    confirmed: bool = False  # by a paired run, which then gives the size

    @property
    def key(self) -> HistoryKey:
        return self.name, self.machine, self.unit

    @property
    def ratio(self) -> float | None:
        return self.after / self.before if self.before > 0 and self.after >= 0 else None

    @property
    def size(self) -> float:
        """For ranking: a halving is as large as a doubling."""
        return abs(math.log(self.ratio)) if self.ratio else math.inf


def changes_in(
    history: History, table: pd.DataFrame, min_effect: float, retired: bool
) -> list[Change]:
    steps, baseline = history.steps, history.baseline
    edges = [0, *(step.index for step in steps), len(history.values)]
    present = np.flatnonzero(np.isfinite(history.values))
    changes = []
    for i, step in enumerate(steps):
        if abs(step.after - step.before) <= min_effect * abs(step.before):
            continue
        near = np.searchsorted(present, [step.earliest, step.latest]).tolist()
        cause, detail = _coincidence(table, history.rows[present], near[0], near[1])
        if cause is Cause.COMMIT and baseline is not None:
            cause, detail = _shared_with(baseline, history, step, edges[i : i + 3], min_effect)
        if cause is Cause.COMMIT and (day := _calendar_day(history, table, step, edges[i : i + 3])):
            cause, detail = Cause.CALENDAR, f"older commits show it too when run from {day} on"
        is_alike = i and abs(step.after - step.before) < 2 * abs(
            steps[i - 1].after - steps[i - 1].before
        )
        if not detail and is_alike and _undone_by(steps[i - 1], [step]):
            detail = "undoes the step before it"
        undone = _undone_by(step, steps[i + 1 :])
        state = State.RECOVERED if undone else State.RETIRED if retired else State.OPEN
        changes.append(
            Change(
                history.name,
                history.machine,
                history.unit,
                order=int(history.orders[step.index]),
                since=int(history.orders[present[max(near[0] - 1, 0)]]),
                until=int(history.orders[step.latest]),
                before=step.before,
                after=step.after,
                after_low=step.after_low,
                after_high=step.after_high,
                worse=(step.after > step.before) != history.higher_is_better,
                confidence=_confidence(step, min_effect),
                cause=cause,
                detail=detail,
                state=state,
                recovered_at=int(history.orders[undone.index]) if undone else None,
            )
        )
    return changes


def _confidence(step: Step, min_effect: float) -> Confidence:
    """By the evidence for a step, and by how much of it the interval vouches for."""
    rose = step.after > step.before
    least = step.after_low - step.before if rose else step.before - step.after_high
    if step.evidence >= 3 and least >= min(
        min_effect * abs(step.before), abs(step.after - step.before) / 2
    ):
        return Confidence.HIGH
    return Confidence.MEDIUM if step.evidence >= 1.5 and least > 0 else Confidence.LOW


def _undone_by(step: Step, later: list[Step]) -> Step | None:
    rise = step.after - step.before
    left = rise
    for other in later:
        left += other.after - other.before
        went_back = (other.after - other.before) / rise < 0
        if went_back and min(left / rise, (other.after - step.before) / rise) <= _REMNANT:
            return other
    return None


def _coincidence(
    table: pd.DataFrame, rows: np.ndarray, earliest: int, latest: int
) -> tuple[Cause, str]:
    """What was steady before the step, and steadily different after it.

    Being steady matters: a host name that changes with every run explains nothing.
    """
    # One point of slack, since a step's place is uncertain.
    before = [circumstances(table, row) for row in rows[: max(earliest - 1, 1)][-MIN_RUN:]]
    after = [circumstances(table, row) for row in rows[min(latest + 1, len(rows) - 1) :][:MIN_RUN]]
    moved = {}
    for key in before[-1]:
        old, new = ({each.get(key) for each in side} for side in (before, after))
        if len(old) == len(new) == 1 and old != new and None not in new:
            moved[key] = f"{key} {old.pop()} → {new.pop()}"
    if not moved:
        return Cause.COMMIT, ""
    if "benchmark version" in moved:
        moved["benchmark version"] = "the benchmark's own code changed"
    if len(moved) > 1:
        moved.pop("environment", None)  # Its name only repeats the versions.
    causes = {_CAUSES.get(key, Cause.DEPENDENCY) for key in moved}
    return min(causes, key=list(Cause).index), "; ".join(moved.values())


def _calendar_day(history: History, table: pd.DataFrame, step: Step, edges: list[int]) -> str:
    """The day on which the level changed, if when a point was run says more than its commit."""
    start, cut, end = edges
    dates = pd.DatetimeIndex(table["run_date"].iloc[history.rows[start:end]])
    values = history.judged[start:end]
    usable = np.isfinite(values) & dates.notna()
    is_new = (np.abs(values - step.after) < np.abs(values - step.before))[usable]
    is_later = (np.arange(start, end) >= cut)[usable]
    by_date = np.argsort(dates[usable], kind="stable")
    # For each place that could split the runs, how many would lie on the wrong side of it.
    errors = np.cumsum(np.where(is_new[by_date], 1, -1)) + (~is_new).sum()
    if len(errors) < 2:
        return ""
    split = int(errors[:-1].argmin()) + 1
    backfilled = by_date[split:][~is_later[by_date[split:]]]
    explained = is_new[backfilled].all() and len(backfilled) >= 2
    # Unless they were run out of order, the step is merely misplaced.
    explained = explained and is_later[by_date[: by_date.tolist().index(backfilled[-1])]].any()
    if explained and errors[split - 1] <= min((is_new != is_later).sum() - 2, len(errors) / 20):
        return f"{dates[usable][by_date[split]]:%Y-%m-%d}"
    return ""


def _shared_with(
    baseline: Floats, history: History, step: Step, edges: list[int], min_effect: float
) -> tuple[Cause, str]:
    if not all(len(side) for side in sides_of(baseline, *edges)):
        return Cause.COMMIT, ""
    values, what = history.values, history.baseline_of
    if min(step.before, step.after) <= 0:
        return Cause.COMMIT, ""
    own = math.log(step.after / step.before)
    control = _log_shift(baseline, edges)[0]
    net, low, high = _log_shift(values / baseline, edges)
    if control / own < 1 / 3 or net / own > 1 - _REMNANT / 2:
        return Cause.COMMIT, ""
    detail = f"{what} moved {format_change(math.exp(control))}"
    remains = low > 0 if own > 0 else high < 0
    if remains and abs(net) > max(min_effect, abs(own) / 4):
        return Cause.COMMIT, f"{detail}, which leaves {format_change(math.exp(net))}"
    return Cause.CONTROLS, detail


def _log_shift(values: Floats, edges: list[int]) -> list[float]:
    before, *after = shift(*sides_of(values, *edges))
    return [math.log(each / before) for each in after]
