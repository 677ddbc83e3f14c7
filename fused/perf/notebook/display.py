"""What the notebooks need beyond figures: selectors, a table of findings, and offline exports."""

from typing import Any

import pandas as pd
import plotly.io as pio
from plotly.io.base_renderers import MimetypeRenderer
from plotly.offline import get_plotlyjs

from fused.errors import require_extra
from fused.perf.comparison.render.html import layout_to_html
from fused.perf.comparison.render.layout import Cell, Layout, Table, Tone
from fused.perf.regressions import describe
from fused.perf.regressions.analysis import Analysis, analyse
from fused.perf.report.content import Report

_TONES: dict[str, Tone] = {"worse": "bad", "better": "good", "elsewhere": ""}
_SHOWN_FINDINGS = 12


class _BareHtml(MimetypeRenderer):  # type: ignore[misc]
    def to_mimebundle(self, figure: dict[str, Any]) -> dict[str, str]:
        html = pio.to_html(figure, include_plotlyjs=False, full_html=False, validate=False)
        return {"text/html": html}


def embed_plotly() -> None:
    """Call once at the top of a notebook, so that its HTML export draws the figures offline.

    Plotly's own renderer puts its script in the first figure's output, which a rerun of that cell
    then loses. Here it is this cell's output, on every run. It adds 5 MB to a saved notebook.
    """
    from IPython.display import display_html

    pio.renderers["fused"] = _BareHtml()
    pio.renderers.default = "plotly_mimetype+fused"
    # Hiding `define` keeps the script from registering with an export's RequireJS instead.
    display_html(f"<script>(function (define) {{{get_plotlyjs()}\n}})()</script>", raw=True)


def explore(source: pd.DataFrame | Analysis) -> Any:
    """Selectors for machine, benchmark and commit, over the history that they choose."""
    require_extra("lab", "ipywidgets")
    from fused.perf.notebook.explorer import Explorer

    return Explorer(source if isinstance(source, Analysis) else analyse(source)).view


def findings_html(analysis: Analysis) -> str:
    report = Report("", analysis, {})
    layout = Layout([report.scope], report.headline)
    sections = report.sections
    for section in (sections.pop("regressions"), *sections.values()):
        rows = []
        for finding in section.findings[:_SHOWN_FINDINGS]:
            worst, commit = finding.changes[0], analysis.commits[finding.order]
            more = f"and {len(finding.changes) - 1} more " * (len(finding.changes) > 1)
            status = describe.status_of(finding, analysis)
            rows.append(
                [
                    Cell(commit.label, (commit.subject or (commit.date or "")[:10])[:50]),
                    Cell(describe.size_of(worst), "", _TONES[describe.kind_of(worst)]),
                    Cell(describe.split_name(worst.name)[1], f"{more}on {worst.machine}"),
                    Cell(finding.confidence, status),
                ]
            )
        if rows:
            title = f"{section.title} ({len(section.findings)})"
            folded = "" if section.key == "regressions" else title
            headers = ["first seen at", "change", "benchmark", "confidence"]
            layout.tables.append(Table(headers, rows, (0, 2, 3), folded))
    layout.notes += [report.aside] if report.aside else []
    layout.notes += [describe.describe_failure(each, analysis) for each in analysis.failures[:5]]
    if any(len(section.findings) > _SHOWN_FINDINGS for section in report.sections.values()):
        layout.notes.append(f"Each table has its first {_SHOWN_FINDINGS}; to_frame() has them all.")
    return layout_to_html(layout)
