"""The report on a set of results. `content` has what it says; the other modules render it."""

from pathlib import Path

from fused.files import check_replaceable, write_text
from fused.perf.report.content import HistoryReport, build_report
from fused.perf.report.exports import FORMAT, to_csv, to_json
from fused.perf.report.page import to_page
from fused.perf.report.summary import to_markdown

__all__ = ["HistoryReport", "build_report", "check_folder", "write_report"]

_RENDERERS = {
    "index.html": to_page,
    "summary.md": to_markdown,
    "report.json": to_json,
    "changes.csv": to_csv,
}


def check_folder(folder: Path) -> None:
    check_replaceable(folder, FORMAT, ("index.html", "report.json"), ("summary.md", "changes.csv"))


def write_report(report: HistoryReport, folder: Path) -> Path:
    """Write the page, the Markdown summary, the JSON and the CSV. Returns the page's path."""
    check_folder(folder)
    texts = {name: render(report) for name, render in _RENDERERS.items()}
    for name, text in texts.items():
        write_text(folder / name, text)
    return folder / "index.html"
