"""What paired runs have shown about a range of commits. It outranks what stored values suggest."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fused.perf.comparison.model import Row, Verdict
from fused.perf.regressions.attribution import Cause, Change, Confidence, State
from fused.perf.regressions.histories import History
from fused.perf.regressions.steps import sides_of


@dataclass(frozen=True)
class PairedResult:
    """Commits are given by the table's `order`."""

    row: Row  # slower, faster or unchanged
    since: int
    until: int
    detail: str = ""
    fixed_at: int | None = None


def with_paired(
    history: History, changes: list[Change], results: Sequence[PairedResult]
) -> list[Change]:
    for result in results:
        worse = result.row.verdict is not Verdict.FASTER
        within = [
            change
            for change in changes
            if change.worse == worse and change.since < result.until and result.since < change.until
        ]
        others = [change for change in changes if change not in within]
        if result.row.verdict is Verdict.UNCHANGED:
            detail = "a paired run of these commits did not show it"
            changes = others + [
                replace(c, cause=Cause.MACHINE, detail=detail) if not c.confirmed else c
                for c in within
            ]
        elif confirmed := _confirmed(history, result, others):
            kept = [c for c in changes if c.confirmed or c not in within]
            changes = [*(c for c in kept if c.order != confirmed.order), confirmed]
    return changes


def _confirmed(history: History, result: PairedResult, others: list[Change]) -> Change | None:
    """At the paired run's size, from the level that the history had before it."""
    row, measured = result.row, history.orders[np.isfinite(history.values)]
    earlier, later = measured[measured <= result.since], measured[measured >= result.until]
    if not (len(later) and row.base and row.head):
        return None
    previous = max((change.order for change in others if change.order <= result.since), default=0)
    start, cut = history.orders.searchsorted([previous, result.since + 1]).tolist()
    left, _ = sides_of(history.judged, start, cut, cut)
    before, afters = row.base.value, [row.head.value] * 3
    if ratio := row.ratio:
        before = float(np.median(left)) if len(left) and left.min() > 0 else before
        afters = [before * (x or ratio.estimate) for x in (ratio.estimate, ratio.low, ratio.high)]
    return Change(
        history.name,
        history.machine,
        history.unit,
        order=int(later[0]),
        since=int(earlier[-1]) if len(earlier) else result.since,
        until=int(later[0]),
        before=before,
        after=afters[0],
        after_low=afters[1],
        after_high=afters[2],
        worse=row.verdict is Verdict.SLOWER,
        confidence=Confidence.HIGH,
        cause=Cause.COMMIT,
        detail=result.detail,
        state=State.OPEN if result.fixed_at is None else State.RECOVERED,
        recovered_at=result.fixed_at,
        confirmed=True,
    )
