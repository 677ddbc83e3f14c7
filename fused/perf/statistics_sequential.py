"""Judges a case again and again as process pairs come in, at a fixed overall error rate.

A case is only looked at after set numbers of pairs. The allowed error is split evenly over all
looks at all cases, so by the union bound every interval of a comparison holds at once, whichever
looks ended it. A case that the budget stops between two looks spends the next one's share.
"""

import math
import statistics
from dataclasses import dataclass, field, replace

from fused.perf.comparison import DEFAULT_CONFIDENCE, DEFAULT_MIN_EFFECT, Ratio, Row, Verdict
from fused.perf.comparison_rows import exact_row, pooled
from fused.perf.statistics import half_width, judge, mean_interval, paired_ratio

# Half as many again each time: finer looks would each get less of the error rate.
LOOKS = (4, 6, 9, 13, 19, 28, 42, 64, 100)


@dataclass(frozen=True)
class Rule:
    cases: int = 1
    min_effect: float = DEFAULT_MIN_EFFECT
    confidence: float = DEFAULT_CONFIDENCE

    @property
    def alpha(self) -> float:
        """The chance that one interval misses."""
        return (1 - self.confidence) / (max(self.cases, 1) * len(LOOKS))


@dataclass
class Evidence:
    """One case's values so far, as `base[pair][round]` and `head[pair][round]`."""

    name: str
    unit: str = "seconds"
    higher_is_better: bool = False
    resolution: float = 0  # a difference below this is the instrument's, however consistent
    base: list[list[float]] = field(default_factory=list)
    head: list[list[float]] = field(default_factory=list)

    @property
    def pairs(self) -> int:
        return len(self.base)


def is_settled(evidence: Evidence, rule: Rule) -> bool:
    """Ask after each pair. Once it is true, take `assess` as final."""
    if evidence.pairs not in LOOKS:
        return False
    return evidence.pairs == LOOKS[-1] or assess(evidence, rule).verdict is not Verdict.INCONCLUSIVE


def assess(evidence: Evidence, rule: Rule) -> Row:
    """The verdict on at least one pair."""
    if _is_exact(evidence):
        return replace(_exact(evidence, rule), replicates=evidence.pairs)
    base, head = pooled(evidence.base), pooled(evidence.head)
    relative, scale = _relative_change(evidence, rule)
    is_ratio = scale in (None, base.value) and relative.estimate > 0
    if is_ratio and relative.low is not None and relative.low <= 0:
        shown: Ratio | None = Ratio(relative.estimate)
    else:
        shown = relative if is_ratio else None
    return Row(
        evidence.name,
        judge(relative, rule.min_effect, evidence.higher_is_better),
        base,
        head,
        shown,
        evidence.unit,
        evidence.higher_is_better,
        replicates=evidence.pairs,
    )


def pairs_to_settle(evidence: Evidence, rule: Rule) -> int | None:
    """The look that would end it if estimate and scatter stayed as they are. None if none would."""
    relative, _ = _relative_change(evidence, rule)
    later = [look for look in LOOKS if look > evidence.pairs]
    if relative.high is None or evidence.pairs < LOOKS[0]:
        return next((look for look in later if look >= LOOKS[2]), None)
    centre, now = relative.estimate, half_width(1, evidence.pairs, rule.alpha)
    for look in later:
        half = (relative.high - centre) * half_width(1, look, rule.alpha) / now
        expected = Ratio(centre, centre - half, centre + half)
        if judge(expected, rule.min_effect) is not Verdict.INCONCLUSIVE:
            return look
    return None


def _relative_change(evidence: Evidence, rule: Rule) -> tuple[Ratio, float | None]:
    """Head over base. Near or below zero, one plus the difference over a scale, also returned."""
    values = [value for rounds in evidence.base + evidence.head for value in rounds]
    if not evidence.resolution and min(values) > 0:
        return paired_ratio(evidence.base, evidence.head, rule.alpha), None
    level = abs(pooled(evidence.base).value)
    scale = max(level, evidence.resolution / rule.min_effect) or max(map(abs, values)) or 1.0
    differences = [
        (statistics.median(head) - statistics.median(base)) / scale
        for base, head in zip(evidence.base, evidence.head, strict=True)
    ]
    mean, half = mean_interval(differences, rule.alpha)
    bounds = (1 + mean - half, 1 + mean + half) if math.isfinite(half) else ()
    return Ratio(1 + mean, *bounds), scale


def _is_exact(evidence: Evidence) -> bool:
    if evidence.pairs < 2 or evidence.resolution:
        return False
    sides = (evidence.base, evidence.head)
    return all(len({value for rounds in side for value in rounds}) == 1 for side in sides)


def _exact(evidence: Evidence, rule: Rule) -> Row:
    base, head = evidence.base[0][0], evidence.head[0][0]
    row = exact_row(evidence.name, base, head, evidence.unit, evidence.higher_is_better)
    # Any change in a count is real. One in the last digits of an error or a score is rounding.
    is_count = float(base).is_integer() and float(head).is_integer()
    if not is_count and abs(head - base) < rule.min_effect * abs(base):
        return replace(row, verdict=Verdict.UNCHANGED)
    return row
