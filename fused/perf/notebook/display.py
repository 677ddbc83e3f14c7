"""What the notebooks need beyond figures: selectors and offline exports."""

from typing import Any

import pandas as pd
import plotly.io as pio
from plotly.io.base_renderers import MimetypeRenderer
from plotly.offline import get_plotlyjs

from fused.errors import require_extra
from fused.perf.regressions.analysis import Analysis, analyse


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
