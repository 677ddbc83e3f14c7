"""Verdicts on results that were not timed in turns, so that the machine may have changed between.

A run's own samples say little about how the next run would differ. Each interval therefore adds a
run-to-run spread, taken from the case's history where there is one and assumed where there is not.
It widens further by how much the other cases scatter, and by the shift that they all share.

report/assets/verdicts.js does the same in the dashboard, so change the two together.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from fused.perf.comparison.model import DEFAULT_CONFIDENCE, Measurement, Ratio, Row, Verdict
from fused.perf.comparison.paired import direction, judge
from fused.perf.comparison.rows import exact_row
from fused.perf.regressions.levels import Floats
from fused.text.units import format_change

# Standard deviations of the difference between the logarithms of two runs.
ASSUMED_SPREAD = 0.05
_LEAST_SPREAD = 0.005
MOST_SCATTER = 0.2
# The most of a shift shared by all cases that is put down to the machine.
MOST_SHARED = math.log(1.3)
ENOUGH_CASES = 8
_ENOUGH_HISTORY = 20

ONE_SAMPLE = "one sample a side cannot give a verdict; store more, or compare the two revisions"
TOO_CLOSE = (
    "too small to tell from the drift between runs; `fused compare BASE HEAD` measures the two "
    "side by side"
)


@dataclass(frozen=True)
class CaseOnBothSides:
    """A case that has a value on both sides."""

    row: Row  # still without its ratio and verdict
    base: Measurement
    head: Measurement
    history: Floats  # its values at every stored commit, if any
    control_shift: float | None = None  # the logarithm of its control's ratio
    runs: int = 1  # on the side that has fewer

    @property
    def shift(self) -> float | None:
        positive = self.base.value > 0 and self.head.value > 0
        return math.log(self.head.value) - math.log(self.base.value) if positive else None


def judge_pairs(
    pairs: Sequence[CaseOnBothSides], timed: Sequence[float], min_effect: float
) -> list[Row]:
    """The cases of one machine, judged together. `timed` is the shift of each of its times."""
    shared = scatter = 0.0
    if len(timed) >= ENOUGH_CASES:
        shared = float(np.median(timed))
        scatter = min(1.48 * float(np.median(np.abs(np.array(timed) - shared))), MOST_SCATTER)
    z = critical_z(len(pairs))
    return [_judge(pair, z, shared, scatter, min_effect) for pair in pairs]


def critical_z(cases: int) -> float:
    return NormalDist().inv_cdf(1 - (1 - DEFAULT_CONFIDENCE) / 2 / max(cases, 1))


def _judge(
    pair: CaseOnBothSides, z: float, shared: float, scatter: float, min_effect: float
) -> Row:
    row, shift = pair.row, pair.shift
    if _is_exact(pair):
        exact = exact_row(
            row.name, pair.base.value, pair.head.value, row.unit, row.higher_is_better
        )
        return replace(exact, params=row.params)
    if pair.base.spread is None or pair.head.spread is None:
        ratio = None if shift is None else Ratio(_exp(shift))
        return replace(row, ratio=ratio, note=ONE_SAMPLE)
    if shift is None:
        return _judge_difference(pair, z)
    between = spread_in(pair.history) or ASSUMED_SPREAD / math.sqrt(pair.runs)
    # The spreads are half an interquartile range, or 0.67 standard deviations.
    within = math.hypot(pair.base.spread, pair.head.spread) / 0.67
    half = z * math.hypot(max(between, scatter), within / 2)
    low, high = shift - half, shift + half
    if row.unit == "seconds":
        machine = max(-MOST_SHARED, min(shared, MOST_SHARED))
        machine = machine if pair.control_shift is None else pair.control_shift
        low, high = min(low, low - machine), max(high, high - machine)
    ratio = Ratio(_exp(shift), _exp(low), _exp(high))
    verdict = judge(ratio, min_effect, row.higher_is_better)
    note = TOO_CLOSE if verdict is Verdict.INCONCLUSIVE else ""
    if note and pair.control_shift and abs(shift) > half:
        note = f"its control moved {format_change(_exp(pair.control_shift))}"
    return replace(row, verdict=verdict, ratio=ratio, replicates=pair.runs, note=note)


def _judge_difference(pair: CaseOnBothSides, z: float) -> Row:
    """For values at or below zero, which have no ratio."""
    noise = [
        abs(side.value) * ((side.spread or 0) + ASSUMED_SPREAD) for side in (pair.base, pair.head)
    ]
    difference = pair.head.value - pair.base.value
    if abs(difference) > z * math.hypot(*noise):
        return replace(pair.row, verdict=direction(difference > 0, pair.row.higher_is_better))
    return replace(pair.row, note=TOO_CLOSE)


def _is_exact(pair: CaseOnBothSides) -> bool:
    """A count is exact once it has been seen to repeat itself. A time never is."""
    if pair.row.unit == "seconds":
        return False
    return all(map(samples_repeat, (pair.base, pair.head))) or history_repeats(pair.history)


def samples_repeat(side: Measurement) -> bool:
    return len(side.samples) > 1 and len(set(side.samples)) == 1


def history_repeats(history: Floats) -> bool:
    repeats = np.diff(history) == 0
    return bool(repeats.sum() >= 3 and repeats.mean() >= 0.75)


def spread_in(history: Floats) -> float | None:
    """From the tail of the moves between neighbours, since runners come in several speeds."""
    moves = np.sort(np.abs(np.diff(np.log(history[history > 0]))))
    if len(moves) < _ENOUGH_HISTORY:
        return None
    # Leave out the largest few, which are the history's real steps.
    return max(float(moves[-3 - len(moves) // 30]) / 2, _LEAST_SPREAD)


def _exp(logarithm: float) -> float:
    return math.exp(max(-700, min(logarithm, 700)))
