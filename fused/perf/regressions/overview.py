"""An analysis at a glance: its headline, its findings by section, and their tables."""

from collections.abc import Callable
from dataclasses import dataclass

from fused.perf.regressions import describe
from fused.perf.regressions.attribution import Cause, State
from fused.perf.regressions.findings import AnalysisData, Finding
from fused.perf.regressions.levels import MIN_RUN
from fused.text.names import split_name
from fused.text.tables.layout import Cell, Layout, Table, Tone
from fused.text.units import count, format_change

_TONES: dict[str, Tone] = {"worse": "bad", "better": "good", "elsewhere": ""}
_SHOWN_FINDINGS = 12


@dataclass(frozen=True)
class FindingGroup:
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


def sections(analysis: AnalysisData) -> dict[str, FindingGroup]:
    sections = {key: FindingGroup(key, title, text, []) for key, title, text, _ in _SECTIONS}
    for finding in analysis.findings:
        key = next(key for key, *_, takes in _SECTIONS if takes(finding))
        sections[key].findings.append(finding)
    return sections


def headline(analysis: AnalysisData) -> str:
    if regressions := analysis.regressions:
        cases = {change.name for finding in regressions for change in finding.changes}
        return f"{count(len(cases), 'benchmark')} got worse at {count(len(regressions), 'commit')}"
    if failures := analysis.failures:
        return f"No regression found, but {count(len(failures), 'benchmark')} failed"
    if all(len(history.values) < 2 * MIN_RUN for history in analysis.histories):
        return f"Too little history to find a step, which takes {2 * MIN_RUN} commits"
    return "No open regressions"


def aside(analysis: AnalysisData) -> str:
    """What is worse through no commit's fault, which a reader should still hear of at once."""
    worse = [
        change
        for finding in sections(analysis)["elsewhere"].findings
        if finding.worse and finding.state is State.OPEN
        for change in finding.changes
    ]
    if not worse:
        return ""
    cases = count(len({change.name for change in worse}), "benchmark")
    largest = describe.size_of(max(worse, key=lambda change: change.size))
    return f"{cases} got worse for a reason other than a commit, by up to {largest}"


def scope(analysis: AnalysisData) -> str:
    histories = analysis.histories
    dates = sorted(commit.date[:10] for commit in analysis.commits.values() if commit.date)
    parts = [
        count(len({history.name for history in histories}), "benchmark"),
        count(len({history.machine for history in histories}), "machine"),
        count(len(analysis.commits), "commit"),
        " to ".join(dict.fromkeys(dates[:1] + dates[-1:])),
        f"changes over {format_change(1 + analysis.min_effect)[1:].replace('.0%', '%')}",
    ]
    return " · ".join(filter(None, parts))


def lay_out(analysis: AnalysisData) -> Layout:
    layout = Layout([scope(analysis)], headline(analysis))
    rest = sections(analysis)
    for section in (rest.pop("regressions"), *rest.values()):
        rows = []
        for finding in section.findings[:_SHOWN_FINDINGS]:
            worst, commit = finding.changes[0], analysis.commits[finding.order]
            more = f"and {len(finding.changes) - 1} more " if len(finding.changes) > 1 else ""
            status = describe.status_of(finding, analysis)
            rows.append(
                [
                    Cell(commit.label, (commit.subject or (commit.date or "")[:10])[:50]),
                    Cell(describe.size_of(worst), "", _TONES[describe.kind_of(worst)]),
                    Cell(split_name(worst.name)[1], f"{more}on {worst.machine}"),
                    Cell(finding.confidence, status),
                ]
            )
        if rows:
            title = f"{section.title} ({len(section.findings)})"
            folded = "" if section.key == "regressions" else title
            headers = ["first seen at", "change", "benchmark", "confidence"]
            layout.tables.append(Table(headers, rows, (0, 2, 3), folded))
    layout.notes += [aside(analysis)] if aside(analysis) else []
    layout.notes += [describe.describe_failure(each, analysis) for each in analysis.failures[:5]]
    if any(len(section.findings) > _SHOWN_FINDINGS for section in sections(analysis).values()):
        layout.notes.append(f"Each table has its first {_SHOWN_FINDINGS}; to_frame() has them all.")
    return layout
