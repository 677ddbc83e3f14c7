"""The report in brief: Markdown for a pull request or a CI job's summary, and terminal lines."""

from collections.abc import Sequence

from fused.perf.regressions import describe
from fused.perf.regressions.analysis import Analysis
from fused.perf.regressions.attribution import Change
from fused.perf.regressions.findings import Finding
from fused.perf.report.content import HistoryReport
from fused.text.escape import escape_markdown, plain
from fused.text.names import split_name
from fused.text.tables.layout import Table
from fused.text.tables.markdown import table_markdown

# These keep a summary of any archive near the 65,536 characters that a GitHub comment may have.
_FINDINGS, _CHANGES, _ITEMS = 15, 3, 15


def to_markdown(report: HistoryReport) -> str:
    analysis = report.analysis
    blocks = [f"## {escape_markdown(f'{report.title}: {report.headline}')}", report.scope]
    blocks += [escape_markdown(line) for line in (report.aside, report.caveat) if line]
    sections = report.sections
    if regressions := sections.pop("regressions").findings:
        blocks.append(_table(regressions, analysis))
    for machine, comparison in report.recent.items():
        blocks += [f"### The last two runs on {escape_markdown(machine)}", comparison.to_markdown()]
    failures = [describe.describe_failure(each, analysis) for each in analysis.failures]
    suspects = [describe.describe_suspect(each, analysis) for each in analysis.suspects]
    for title, items in (
        ("Failing", failures),
        ("Too recent to tell", suspects),
        ("Files left out", report.problems),
    ):
        if items:
            lines = [f"- {escape_markdown(item)}" for item in items[:_ITEMS]]
            blocks += [f"### {title}", "\n".join(lines) + _rest(items, _ITEMS)]
    for section in sections.values():
        if section.findings:
            title = f"<summary>{section.title} ({len(section.findings)})</summary>"
            blocks.append(f"<details>{title}\n\n{_table(section.findings, analysis)}\n\n</details>")
    return "\n\n".join(block.rstrip() for block in blocks) + "\n"


def to_lines(report: HistoryReport, limit: int = 5) -> list[str]:
    lines = list(filter(None, [report.headline, report.aside, report.caveat, report.scope]))
    regressions = report.analysis.regressions
    for finding in regressions[:limit]:
        worst, commit = finding.changes[0], report.analysis.commits[finding.order]
        more = f" and {len(finding.changes) - 1} more" if len(finding.changes) > 1 else ""
        where = f"{describe.direction_of(worst)} at {commit.label} on {worst.machine}"
        where += f", {describe.sureness_of(finding)}"
        lines += [
            "",
            f"{describe.size_of(worst):>9} {where}",
            f"{'':10}{split_name(worst.name)[1]}{more}",
        ]
        extra = [say(finding, report.analysis) for say in (describe.range_of, describe.note_of)]
        lines += [f"{'':10}{line}" for line in extra if line]
    if len(regressions) > limit:
        lines += ["", f"and {len(regressions) - limit} more in the report"]
    return [plain(line) for line in lines]


def _table(findings: Sequence[Finding], analysis: Analysis) -> str:
    rows = [["commit", "benchmark", "machine", "change", "levels", "confidence"]]
    for finding in findings[:_FINDINGS]:
        commit = analysis.commits[finding.order]
        about = [commit.label, (commit.subject or "")[:80], describe.range_of(finding, analysis)]
        about += [describe.status_of(finding, analysis), describe.note_of(finding, analysis)]
        first = " · ".join(filter(None, about))
        for i, change in enumerate(finding.changes[:_CHANGES]):
            rows.append(["" if i else first, *_cells(change)])
        if len(finding.changes) > _CHANGES:
            rows.append(["", f"and {len(finding.changes) - _CHANGES} more", "", "", "", ""])
    return table_markdown(Table.of(rows, (0, 1, 2, 5))) + _rest(findings, _FINDINGS)


def _cells(change: Change) -> list[str]:
    size = f"{describe.size_of(change)} ({describe.interval_of(change)})"
    levels = describe.levels_of(change.before, change.after, change.unit)
    return [
        change.name,
        change.machine,
        size,
        levels,
        "confirmed" if change.confirmed else change.confidence,
    ]


def _rest(items: Sequence[object], shown: int) -> str:
    return f"\n\nand {len(items) - shown} more in the full report" if len(items) > shown else ""
