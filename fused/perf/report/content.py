"""What a report says, apart from how it looks."""

from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd

from fused.errors import ExitStatus, IncompleteError
from fused.perf.comparison.model import DEFAULT_MIN_EFFECT, Comparison, Verdict
from fused.perf.regressions.analysis import Analysis, Finding, analyse
from fused.perf.regressions.attribution import Cause, State
from fused.perf.regressions.describe import size_of
from fused.perf.regressions.histories import lanes_of
from fused.perf.regressions.levels import MIN_RUN
from fused.perf.unpaired.sides import compare
from fused.text.units import count, format_change


@dataclass(frozen=True)
class Section:
    key: str
    title: str
    explanation: str
    findings: list[Finding]


# A finding goes to the first section that takes it.
_SECTIONS: list[tuple[str, str, str, Callable[[Finding], bool]]] = [
    (
        "elsewhere",
        "Not the commit's doing",
        "Something else changed at the same point: the machine, a dependency or the benchmark.",
        lambda finding: finding.cause is not Cause.COMMIT,
    ),
    (
        "regressions",
        "Open regressions",
        "The surest and largest first. These were not timed in turns, so confirm before reverting.",
        lambda finding: finding.worse and finding.state is State.OPEN,
    ),
    (
        "past",
        "Past regressions",
        "These have since recovered, or are no longer measured.",
        lambda finding: finding.worse,
    ),
    ("improvements", "Improvements", "The surest and largest first.", lambda finding: True),
]


@dataclass(frozen=True)
class Report:
    title: str
    analysis: Analysis
    # The last two runs of each machine whose history is too short to hold a step.
    recent: dict[str, Comparison]
    problems: tuple[str, ...] = ()
    commit_url: str | None = None  # a commit's page, less the hash

    @property
    def sections(self) -> dict[str, Section]:
        sections = {key: Section(key, title, text, []) for key, title, text, _ in _SECTIONS}
        for finding in self.analysis.findings:
            key = next(key for key, *_, takes in _SECTIONS if takes(finding))
            sections[key].findings.append(finding)
        return sections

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
        if regressions := self.analysis.regressions:
            cases = {change.name for finding in regressions for change in finding.changes}
            return (
                f"{count(len(cases), 'benchmark')} got worse at {count(len(regressions), 'commit')}"
            )
        if self.recently_worse:
            return f"{count(self.recently_worse, 'benchmark')} got worse in the latest run"
        if failures := self.analysis.failures:
            return f"No regression found, but {count(len(failures), 'benchmark')} failed"
        if all(len(history.values) < 2 * MIN_RUN for history in self.analysis.histories):
            return f"Too little history to find a step, which takes {2 * MIN_RUN} commits"
        return "No open regressions"

    @property
    def aside(self) -> str:
        """What is worse through no commit's fault, which a reader should still hear of at once."""
        worse = [
            change
            for finding in self.sections["elsewhere"].findings
            if finding.worse and finding.state is State.OPEN
            for change in finding.changes
        ]
        if not worse:
            return ""
        cases = count(len({change.name for change in worse}), "benchmark")
        largest = size_of(max(worse, key=lambda change: change.size))
        return f"{cases} got worse for a reason other than a commit, by up to {largest}"

    @property
    def scope(self) -> str:
        histories = self.analysis.histories
        dates = sorted(commit.date[:10] for commit in self.analysis.commits.values() if commit.date)
        parts = [
            count(len({history.name for history in histories}), "benchmark"),
            count(len({history.machine for history in histories}), "machine"),
            count(len(self.analysis.commits), "commit"),
            " to ".join(dict.fromkeys(dates[:1] + dates[-1:])),
            f"changes over {format_change(1 + self.analysis.min_effect)[1:].replace('.0%', '%')}",
        ]
        return " · ".join(filter(None, parts))


def build_report(
    table: pd.DataFrame,
    title: str,
    *,
    min_effect: float = DEFAULT_MIN_EFFECT,
    commit_url: str | None = None,
) -> Report:
    if table.empty:
        raise IncompleteError("the result files hold no measurements; did the benchmarks run?")
    recent = {}
    for machine, rows in table.groupby(pd.Series(lanes_of(table), table.index), observed=True):
        labels = rows.sort_values("order")["revision"].unique()
        # Without dates, nothing says that after.json is later than before.json.
        if 2 <= len(labels) < 2 * MIN_RUN and rows["date"].notna().all():
            comparison = compare(rows, labels[-2], labels[-1], min_effect=min_effect)
            if any(row.base and row.head for row in comparison.rows):
                recent[str(machine)] = comparison
    problems = tuple(table.attrs.get("problems", ()))
    return Report(title, analyse(table, min_effect=min_effect), recent, problems, commit_url)
