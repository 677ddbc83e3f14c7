"""How the time grows with the size of the problem."""

import math
import re
from itertools import pairwise

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from fused.errors import UsageError
from fused.perf import theme
from fused.perf.figures.selection import Source, snapshot, where
from fused.text.escape import escape_plotly
from fused.text.names import short_names
from fused.text.units import format_value

_SIZE_NAMES = ("elements", "size", "n", "arg1")
_MAX_PANELS, _MAX_LINES, _COLOURS = 8, 16, len(theme.PALETTE)
# The rivals in `fused bench crossover`.
_WORKERS = ("one worker", "parallel")


def scaling(
    source: Source,
    benchmark: str | None = None,
    *,
    x: str | None = None,
    rivals: tuple[str, str] = _WORKERS,
    machine: str | None = None,
    commit: str | None = None,
) -> go.Figure:
    """Values against the numeric parameter `x`: a panel per benchmark, a line per implementation.

    Args:
        source: A table of results, a comparison or an analysis.
        benchmark: Part of the name of the benchmarks to show.
        x: The parameter on the horizontal axis.
        rivals: Two implementations. Where both were timed, it marks where the second starts to win.
        machine: Part of a machine's name.
        commit: The commit to show, by default the latest.

    Example:
        >>> table = fused.race(torch.tanh, torch.Tensor.tanh, shapes=[(8,), (64,)], seconds=0.05)
        >>> figure = fused.perf.figures.scaling(table)
    """
    rows = snapshot(source, benchmark, machine, commit)
    parameters = [p for p in rows.attrs.get("parameters", ()) if rows[p].notna().any()]
    numeric = {p: pd.to_numeric(rows[p].astype(object), errors="coerce") for p in parameters}
    sizes = [p for p in parameters if numeric[p][numeric[p] > 0].nunique() > 1]
    if x is not None and x not in sizes:
        raise UsageError(f"{x!r} is not a numeric parameter that varies; there are {sizes}")
    x = x or next((name for name in (*_SIZE_NAMES, *sizes) if name in sizes), None)
    if x is None:
        return theme.empty_figure("Scaling", "No benchmark here varies a numeric parameter.")
    rows = rows.assign(
        size_=numeric[x].astype(float),
        panel_=[_panel(row, x) for row in rows.to_dict("records")],
    ).query("size_ > 0 and value > 0")
    others = [p for p in parameters if p not in (x, "workload", "family", "shape")]
    panels = [
        group for _, group in rows.groupby("panel_", sort=False) if group["size_"].nunique() > 1
    ]
    if not panels:
        return theme.empty_figure("Scaling", f"No benchmark here has results at two values of {x}.")
    shown = panels[:_MAX_PANELS]
    more = f" · {len(shown)} of {len(panels)} benchmarks" if len(panels) > len(shown) else ""
    columns = min(len(shown), 2)
    lines = math.ceil(len(shown) / columns)
    figure = theme.new_figure(f"Scaling with {x}", where(rows) + more, 170 + 290 * lines)
    titles = short_names([panel["panel_"].iloc[0] for panel in shown])
    figure.set_subplots(lines, columns, vertical_spacing=0.26 / lines, horizontal_spacing=0.09)
    varying = [name for name in others if any(each[name].nunique() > 1 for each in shown)]
    # Labels are made of the same parameters in every panel, so that a series keeps its look.
    shown = [each.assign(line_=_line_labels(each, varying)) for each in shown]
    colours = theme.colours_of(pd.concat(shown)["line_"])
    styles: dict[str, int] = {}
    for i, (panel, title) in enumerate(zip(shown, titles, strict=True)):
        cell = {"row": i // columns + 1, "col": i % columns + 1}
        _add_lines(figure, panel, x, colours, styles, cell)
        axis = theme.log_axis(panel["size_"], "")
        axis["ticktext"] = [_count(tick) for tick in axis["tickvals"]]
        figure.update_xaxes(axis | {"title": escape_plotly(x)}, **cell)
        figure.update_yaxes(theme.log_axis(panel["value"], panel["unit"].iloc[0]), **cell)
        text = f"<b>{escape_plotly(theme.shorten(title, 44))}</b>"
        if size := crossover(panel, rivals):
            figure.add_vline(size, line={"color": theme.MUTED, "width": 1, "dash": "dot"}, **cell)
            # No finer than the sizes that were timed can place it.
            digits = 2 if (np.diff(np.log(np.unique(panel["size_"]))) < 1).all() else 1
            rounded = _count(float(f"{size:.{digits}g}"))
            text += f"<br>{escape_plotly(rivals[1])} wins from about {rounded}"
        corner = {"xref": "x domain", "yref": "y domain", "x": 0.01, "y": 1, "align": "left"}
        figure.add_annotation(text=text, showarrow=False, bgcolor="white", **corner, **cell)
    legend = theme.LEGEND_BESIDE if len(styles) > 4 else None
    figure.update_layout(showlegend=len(styles) > 1, legend=legend)
    return figure


def crossover(panel: pd.DataFrame, rivals: tuple[str, str] = _WORKERS) -> float | None:
    """The size above which the second rival always beats the first, interpolated on a log scale."""
    if "impl" not in panel or not set(rivals) <= set(panel["impl"]):
        return None
    times = panel.pivot_table(index="size_", columns="impl", values="value", observed=True)
    gains = np.log(times[rivals[0]] / times[rivals[1]]).dropna()
    for (larger, gain), (smaller, loss) in pairwise(gains[::-1].items()):
        if gain <= 0:
            return None
        if loss <= 0:
            return float(smaller * (larger / smaller) ** (loss / (loss - gain)))
    return None


def _panel(row: dict[object, object], x: str) -> str:
    for family in ("workload", "family"):
        if isinstance(name := row.get(family), str):
            return name
    benchmark = str(row["benchmark"])
    if row["format"] == "asv":
        return benchmark
    # Other tools spell the parameters out in the name.
    stem = re.sub(r"\[.*\]$", "", benchmark)
    return re.sub(rf"(\b{re.escape(x)}=)?\b{re.escape(str(row[x]))}\b", x, stem)


def _line_labels(panel: pd.DataFrame, varying: list[str]) -> list[str]:
    return [
        ", ".join(
            str(row[p]) if p == "impl" else f"{p}={row[p]}" for p in varying if pd.notna(row[p])
        )
        for row in panel.to_dict("records")
    ]


def _add_lines(
    figure: go.Figure,
    panel: pd.DataFrame,
    x: str,
    colours: dict[str, str],
    styles: dict[str, int],
    cell: dict[str, int],
) -> None:
    lines = list(panel.groupby("line_", sort=False))
    if len(lines) > _MAX_LINES:
        corner = {"xref": "x domain", "yref": "y domain", "x": 1, "y": 0, "showarrow": False}
        figure.add_annotation(text=f"{_MAX_LINES} of {len(lines)} lines", **corner, **cell)
    for label, points in lines[:_MAX_LINES]:
        is_new = str(label) not in styles
        style = styles.setdefault(str(label), len(styles))
        points = points.sort_values("size_")
        # The first line has large markers, so that it shows where another lies on it.
        figure.add_scatter(
            x=points["size_"],
            y=points["value"],
            mode="lines+markers",
            name=escape_plotly(theme.shorten(str(label), 44) or "without these"),
            legendgroup=str(style),
            showlegend=is_new,
            line={"color": colours[str(label)], "width": 1.8}
            | {"dash": ("solid", "dash", "dot")[style // _COLOURS % 3]},
            marker={"symbol": theme.SYMBOLS[style % _COLOURS], "size": 6 if style else 11},
            hovertext=[
                theme.hover(format_value(row["value"], row["unit"]), row["name"], f"{x} {row[x]}")
                for row in points.to_dict("records")
            ],
            hoverinfo="text",
            **cell,
        )


def _count(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.3g}"
