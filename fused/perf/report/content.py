"""What a report says, apart from how it looks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pandas as pd

from fused.errors import ExitStatus, IncompleteError
from fused.perf.comparison.comparison import Comparison
from fused.perf.comparison.model import DEFAULT_MIN_EFFECT, Row, Verdict
from fused.perf.regressions import overview
from fused.perf.regressions.analysis import Analysis, analyse
from fused.perf.regressions.histories import lanes_of
from fused.perf.regressions.levels import MIN_RUN
from fused.perf.regressions.paired_results import PairedResult
from fused.perf.thresholds import Thresholds
from fused.perf.unpaired.sides import compare
from fused.text.units import count


@dataclass(frozen=True)
class HistoryReport:
    title: str
    analysis: Analysis
    # The last two runs of each machine whose history is too short to hold a step.
    recent: dict[str, Comparison]
    problems: tuple[str, ...] = ()
    commit_url: str | None = None  # a commit's page, less the hash
    night_page: str | None = None  # the nightly report that it belongs to

    @property
    def recently_worse(self) -> int:
        return sum(len(each.having(Verdict.SLOWER)) for each in self.recent.values())

    @property
    def exit_status(self) -> ExitStatus:
        if self.analysis.regressions or self.recently_worse:
            return ExitStatus.REGRESSION
        return ExitStatus.INCOMPLETE if self.analysis.failures or self.problems else ExitStatus.OK

    @property
    def headline(self) -> str:
        if self.recently_worse and not self.analysis.regressions:
            return f"{count(self.recently_worse, 'benchmark')} got worse in the latest run"
        return overview.headline(self.analysis)

    @property
    def sections(self) -> dict[str, overview.FindingGroup]:
        return overview.sections(self.analysis)

    @property
    def aside(self) -> str:
        return overview.aside(self.analysis)

    @property
    def caveat(self) -> str:
        return overview.caveat(self.analysis)

    @property
    def scope(self) -> str:
        return overview.scope(self.analysis)


def build_report(
    table: pd.DataFrame,
    title: str,
    *,
    min_effect: float = DEFAULT_MIN_EFFECT,
    commit_url: str | None = None,
    thresholds: Thresholds | None = None,
    paired: Sequence[PairedResult] | None = None,
) -> HistoryReport:
    """`paired` has what a nightly run found, which stands in for comparing the last two runs."""
    if table.empty:
        raise IncompleteError("the result files hold no measurements; did the benchmarks run?")
    recent = {}
    for machine, rows in table.groupby(pd.Series(lanes_of(table), table.index), observed=True):
        labels = rows.sort_values("order")["revision"].unique()
        # Without dates, nothing says that after.json is later than before.json.
        if paired is None and 2 <= len(labels) < 2 * MIN_RUN and rows["date"].notna().all():
            comparison = compare(rows, labels[-2], labels[-1], min_effect=min_effect)
            if any(row.base and row.head for row in comparison.rows):
                recent[str(machine)] = _by_own_thresholds(comparison, thresholds or Thresholds())
    problems = tuple(table.attrs.get("problems", ()))
    analysis = analyse(table, min_effect=min_effect, thresholds=thresholds, paired=paired or ())
    return HistoryReport(title, analysis, recent, problems, commit_url)


def _by_own_thresholds(comparison: Comparison, thresholds: Thresholds) -> Comparison:
    def judged(row: Row) -> Row:
        if thresholds.waives(row.name, comparison.head.commit):
            return replace(row, verdict=Verdict.SKIPPED, note="regressions_first_commits waives it")
        own = thresholds.effect(row.name)
        if own and row.ratio and abs(row.ratio.estimate - 1) < own:
            return replace(row, verdict=Verdict.UNCHANGED, note=f"its threshold is {100 * own:g}%")
        return row

    rows = (judged(row) if row.verdict is Verdict.SLOWER else row for row in comparison.rows)
    return replace(comparison, rows=tuple(rows))
