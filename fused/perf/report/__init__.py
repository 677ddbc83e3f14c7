"""The report on a set of results. `Report` holds what it says; the other modules render it."""

from pathlib import Path

from fused.errors import UsageError
from fused.files import write_text
from fused.perf.report.content import Report, build_report
from fused.perf.report.exports import to_csv, to_json
from fused.perf.report.page import to_page
from fused.perf.report.summary import to_markdown

__all__ = ["Report", "build_report", "check_folder", "write_report"]

_RENDERERS = {
    "index.html": to_page,
    "summary.md": to_markdown,
    "report.json": to_json,
    "changes.csv": to_csv,
}


def check_folder(folder: Path) -> None:
    """Refuse to replace files that an earlier report did not write, such as a site's own index."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file; give a folder for the report")
    present = [name for name in _RENDERERS if (folder / name).exists()]
    if present and not any(_is_ours(folder / name) for name in present):
        raise UsageError(f"{folder / present[0]} is not from a fused report; choose another folder")


def write_report(report: Report, folder: Path) -> Path:
    """Write the page, the Markdown summary, the JSON and the CSV. Returns the page's path."""
    check_folder(folder)
    texts = {name: render(report) for name, render in _RENDERERS.items()}
    for name, text in texts.items():
        write_text(folder / name, text)
    return folder / "index.html"


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return b'"fused-report"' in file.read(300)
