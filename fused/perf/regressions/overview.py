"""An analysis at a glance: its headline, its findings by section, and their tables."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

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
        "Changes with another cause",
        "Something else changed at the same point: the machine, a dependency or the benchmark.",
        lambda finding: finding.cause is not Cause.COMMIT,
    ),
    (
        "regressions",
        "Open regressions",
        "The surest and largest first. Before reverting one, confirm it with fused compare.",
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
        commits = {finding.order for finding in regressions}
        text = f"{count(len(cases), 'benchmark')} got worse at {count(len(commits), 'commit')}"
        confirmed = {finding.order for finding in regressions if finding.confirmed}
        if confirmed:
            return text + (
                ", confirmed" if confirmed == commits else f", {len(confirmed)} confirmed"
            )
        is_shared = all(finding.note for finding in regressions)
        return text + (", through the machine or the code" if is_shared else "")
    if failures := analysis.failures:
        return f"No regression found, but {count(len(failures), 'benchmark')} failed"
    judged = [history for history in analysis.current if history.smallest_change < math.inf]
    if not judged:
        longest = max((int(np.isfinite(each.values).sum()) for each in analysis.current), default=0)
        return (
            f"Too little history: a step takes {2 * MIN_RUN} results of one benchmark on one "
            f"machine, and the most here is {longest}"
        )
    if 2 * len(analysis.noisy) > len(judged):
        return f"Too noisy to tell: a change of {_typical_blindness(analysis)} could go unseen"
    if analysis.noisy:
        return f"No regression found, but {_are(len(analysis.noisy))} too noisy to tell"
    if 2 * len(judged) < len(analysis.current):
        return "No regression found, but most benchmarks have too little history to tell"
    return "No open regressions"


def caveat(analysis: AnalysisData) -> str:
    """What the histories could not have shown."""
    parts = []
    if noisy := analysis.noisy:
        text = f"{_are(len(noisy), len(analysis.current))} too noisy to show a change under "
        text += _typical_blindness(analysis)
        worst = describe.amount(noisy[0].smallest_change)
        parts.append(text if text.endswith(worst) else f"{text} or so (at worst {worst})")
    short = sum(history.smallest_change == math.inf for history in analysis.current)
    if 0 < short < len(analysis.current):
        parts.append(f"{_are(short)} too new to show a step")
    return "; ".join(parts)


def _are(number: int, total: int = 0) -> str:
    """Counts histories, so a benchmark on two machines is two."""
    some = f"{number:,} of {count(total, 'case')}" if total > 1 else count(number, "case")
    return f"{some} is" if number == 1 else f"{some} are"


def _typical_blindness(analysis: AnalysisData) -> str:
    return describe.amount(analysis.noisy[len(analysis.noisy) // 2].smallest_change)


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
            status = describe.status_of(finding, analysis) or describe.note_of(finding, analysis)
            about = (
                (commit.subject or (commit.date or "")[:10])[:50],
                describe.range_of(finding, analysis),
            )
            rows.append(
                [
                    Cell(commit.label, " · ".join(filter(None, about))),
                    Cell(describe.size_of(worst), "", _TONES[describe.kind_of(worst)]),
                    Cell(split_name(worst.name)[1], f"{more}on {worst.machine}"),
                    Cell("confirmed" if finding.confirmed else finding.confidence, status),
                ]
            )
        if rows:
            title = f"{section.title} ({len(section.findings)})"
            folded = "" if section.key == "regressions" else title
            headers = ["first seen at", "change", "benchmark", "confidence"]
            layout.tables.append(Table(headers, rows, (0, 2, 3), folded))
    layout.notes += filter(None, (aside(analysis), caveat(analysis)))
    layout.notes += [describe.describe_failure(each, analysis) for each in analysis.failures[:5]]
    if any(len(section.findings) > _SHOWN_FINDINGS for section in sections(analysis).values()):
        layout.notes.append(f"Each table has its first {_SHOWN_FINDINGS}; to_frame() has them all.")
    return layout
