"""`explore`, which can be imported without the widgets."""

from pathlib import Path
from typing import Any

import pandas as pd

from fused.errors import require_extra
from fused.perf.regressions.analysis import Analysis, analyse


def explore(source: pd.DataFrame | Analysis, repo: str | Path = ".") -> Any:
    """Selectors for machine, benchmarks, range and two commits, over every view of the results.

    Click a point to choose the later commit, and shift-click for the earlier. It needs the `lab`
    extra.

    Args:
        source: What `load` or `analyse` returned.
        repo: If this checkout has the two commits, the command that measures them is shown too.

    Example:
        >>> table = fused.perf.load("results/asv")
        >>> explorer = fused.perf.explore(table)
    """
    require_extra("lab", "ipywidgets", "anywidget")
    from fused.perf.notebook.explorer import Explorer

    return Explorer(source if isinstance(source, Analysis) else analyse(source), Path(repo))
