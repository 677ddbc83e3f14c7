"""What the notebooks need beyond figures: selectors and offline exports."""

from pathlib import Path
from typing import Any

import pandas as pd
import plotly.io as pio
from plotly.io.base_renderers import MimetypeRenderer
from plotly.offline import get_plotlyjs

from fused.errors import require_extra
from fused.perf.regressions.analysis import Analysis, analyse
from fused.perf.theme import DARK_CSS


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
    script = f"<script>(function (define) {{{get_plotlyjs()}\n}})()</script>"
    display_html(f"<style>{DARK_CSS}</style>{script}", raw=True)


def explore(source: pd.DataFrame | Analysis, repo: str | Path = ".") -> Any:
    """Selectors for machine, benchmarks, range and two commits, over every view of the results.

    If `repo` is a checkout that has the two commits, it also gives the command that measures them.
    """
    require_extra("lab", "ipywidgets", "anywidget")
    from fused.perf.notebook.explorer import Explorer

    return Explorer(source if isinstance(source, Analysis) else analyse(source), Path(repo))
