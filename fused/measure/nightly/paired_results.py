"""What the nights' paired runs have shown, placed among the stored commits for the charts."""

from collections.abc import Iterator

import pandas as pd

from fused.measure.bisection.culprit import Culprit
from fused.measure.nightly.state import NightlyState
from fused.measure.nightly.timeline import Timeline
from fused.perf.comparison.model import Row, Verdict
from fused.perf.regressions.histories import commits_of
from fused.perf.regressions.paired_results import PairedResult


def paired_results(
    state: NightlyState, improvements: list[Culprit], timeline: Timeline, table: pd.DataFrame
) -> Iterator[PairedResult]:
    positions = timeline.positions
    stored = {
        positions[commit.hash]: order
        for order, commit in commits_of(table).items()
        if commit.hash in positions
    }

    def around(span: range) -> tuple[int, int] | None:
        """The nearest stored commits on each side."""
        before = [position for position in stored if position < span.start]
        after = [position for position in stored if position >= span.stop - 1]
        return (stored[max(before)], stored[min(after)]) if span and before and after else None

    for each in state.dismissed:
        is_here = each.good in positions and each.bad in positions
        if is_here and (ends := around(range(positions[each.good] + 1, positions[each.bad] + 1))):
            yield from (PairedResult(Row(case, Verdict.UNCHANGED), *ends) for case in each.cases)
    found = [(each.culprit, each.remaining, each.checked) for each in state.regressions]
    found += [(culprit, culprit.cases, "") for culprit in improvements]
    for culprit, remaining, checked in found:
        if ends := around(span := timeline.span(culprit)):
            is_stored = span[-1] in stored and len(span) == 1 and not culprit.merge
            detail = "" if is_stored else f"the paired runs name {culprit.title}"
            fixed_at = stored.get(positions.get(checked, -1), max(stored.values()))
            for row in culprit.comparison.rows:
                yield PairedResult(row, *ends, detail, None if row.name in remaining else fixed_at)
