"""The one look of every figure, and axes in real units."""

import math
from collections.abc import Iterable, Mapping
from itertools import cycle
from typing import Any

import plotly.graph_objects as go

from fused.perf.outputs import cell
from fused.text.escape import escape_plotly
from fused.text.names import short_names
from fused.text.units import format_value

# Okabe and Ito's palette, which stays distinct under every common colour blindness.
BETTER, WORSE, NEUTRAL, INK = "#0072b2", "#d55e00", "#8a939e", "#1f2933"
PALETTE = [BETTER, "#e69f00", "#009e73", "#cc79a7", "#56b4e9", WORSE, INK]
SYMBOLS = ["circle", "square", "diamond", "triangle-up", "x", "triangle-down", "star"]
# Eleven is prime, so a colour meets the same symbol again as late as can be.
SYMBOLS += ["cross", "pentagon", "triangle-left", "triangle-right"]
DIVERGING = [[0, BETTER], [0.45, "#eef2f6"], [0.55, "#f6f1ec"], [1, WORSE]]
MUTED, GRID = "#5f6b7a", "#e8ebef"
# For a legend too long for one line, which would grow up into the title.
LEGEND_BESIDE = {"orientation": "v", "x": 1.01, "xanchor": "left", "y": 1, "yanchor": "top"}

_USUAL = {"fused": BETTER, "eager": PALETTE[1], "control": PALETTE[1], "copy": NEUTRAL}
_USUAL |= {"torch.compile": PALETTE[2], "onnxruntime": PALETTE[3]}

_AXIS = {
    "gridcolor": GRID,
    "linecolor": "#c5ccd4",
    "zeroline": False,
    "ticklabelstandoff": 4,
    "automargin": True,
    "title": {"standoff": 10, "font": {"size": 12, "color": MUTED}},
}
TEMPLATE = {
    "layout": {
        "font": {
            "family": "system-ui, 'Segoe UI', Helvetica, sans-serif",
            "size": 12,
            "color": INK,
        },
        "title": {
            "x": 0,
            "xref": "container",
            "y": 1,
            "yanchor": "top",
            "font": {"size": 16, "weight": 600},
        }
        | {
            "pad": {"l": 12, "t": 22},
            "subtitle": {"font": {"size": 12, "color": MUTED, "weight": 400}},
        },
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "colorway": PALETTE,
        "xaxis": _AXIS,
        "yaxis": _AXIS,
        "legend": {"orientation": "h", "x": 1, "xanchor": "right", "y": 1, "yanchor": "bottom"},
        "hoverlabel": {"bgcolor": "white", "font": {"color": INK}, "align": "left"},
        "hovermode": "closest",
        "modebar": {"remove": ["sendChartToCloud", "select2d", "lasso2d"]},
        "margin": {"l": 20, "r": 24, "t": 92, "b": 50},
    }
}


class Figure(go.Figure):  # type: ignore[misc]
    """In a notebook it also leaves a picture of itself, for viewers that run no script."""

    def show(self, *args: Any, **options: Any) -> None:
        if args or options or not cell.is_in_notebook():
            super().show(*args, **options)
            return
        from fused.perf.outputs.still import picture_of  # matplotlib is slow to import

        cell.show(self.to_dict(), picture_of(self, "svg"))

    def _ipython_display_(self) -> None:
        (self.show if cell.is_in_notebook() else super()._ipython_display_)()


def colours_of(names: Iterable[str]) -> dict[str, str]:
    """A colour for each series. The usual ones have theirs in every figure, whatever the order."""
    distinct = list(dict.fromkeys(names))
    taken = {_USUAL[name] for name in distinct if name in _USUAL}
    free = cycle([colour for colour in PALETTE if colour not in taken] or PALETTE)
    others = {name: next(free) for name in sorted(distinct) if name not in _USUAL}
    return {name: _USUAL.get(name) or others[name] for name in distinct}


def new_figure(title: str, subtitle: str = "", height: int = 440) -> go.Figure:
    heading = {"text": escape_plotly(title), "subtitle": {"text": escape_plotly(subtitle)}}
    return Figure(layout={"template": TEMPLATE, "title": heading, "height": height})


def empty_figure(title: str, reason: str) -> go.Figure:
    """Says why there is nothing to draw, so that a notebook runs on any results."""
    figure = new_figure(title, reason, height=90)
    figure.update_layout(xaxis_visible=False, yaxis_visible=False, margin={"t": 70, "b": 0})
    return figure


def hover(*lines: str | None) -> str:
    """Lines of plain text as a hover label, the first in bold."""
    first, *rest = (escape_plotly(shorten(line, 110)) for line in lines if line)
    return "<br>".join([f"<b>{first}</b>", *rest])


def shorten(text: str, width: int = 62) -> str:
    """Keeps the end, where benchmarks' names differ."""
    keep = width // 4
    return text if len(text) <= width else f"{text[:keep]}…{text[keep + 1 - width :]}"


def name_symbols(figure: go.Figure, symbols: Mapping[str, str]) -> None:
    """Adds to the legend what each marker's shape stands for."""
    for name, symbol in symbols.items():
        key = {"color": NEUTRAL, "size": 9, "symbol": symbol}
        label = escape_plotly(shorten(name, 44))
        figure.add_scatter(x=[None], y=[None], mode="markers", marker=key, name=label)


def rows_axis(labels: list[str]) -> dict[str, Any]:
    """A vertical axis with a label for each row, from the top. Traces give the row's number."""
    return {
        "tickvals": list(range(len(labels))),
        "ticktext": [escape_plotly(shorten(label)) + "  " for label in short_names(labels)],
        "range": [len(labels) - 0.4, -0.6],
        "showgrid": False,
    }


def rows_height(rows: int, pitch: int = 24) -> int:
    return 170 + pitch * max(rows, 2)


def log_axis(values: Iterable[float], unit: str) -> dict[str, Any]:
    """A logarithmic axis whose ticks carry their own unit: 100 ns, 1 µs, 10 µs."""
    positive = [value for value in values if 0 < value < math.inf]
    if not positive:
        return {}
    low, high = min(positive), max(positive)
    if unit == "bytes":
        step = max(1, math.ceil(math.log2(high / low) / 7))
        ticks = [2.0**p for p in range(int(math.log2(low)) // step * step, 64, step)]
    else:
        decades = math.log10(high / low)
        multiples = (1,) if decades > 2.5 else (1, 2, 5) if decades > 0.8 else (1, 1.5, 2, 3, 5, 7)
        powers = range(math.floor(math.log10(low)) - 1, min(math.ceil(math.log10(high)) + 1, 308))
        ticks = [multiple * 10.0**power for power in powers for multiple in multiples]
    if sum(low <= tick <= high for tick in ticks) < 2:
        ticks = sorted({low, math.sqrt(low * high), high})
    return {"type": "log", "tickvals": ticks, "ticktext": [tick_text(t, unit) for t in ticks]}


def tick_text(value: float, unit: str) -> str:
    if unit == "×" and 0 < value <= 0.1:
        return f"1/{1 / value:,.3g}×" if value > 0.002 else f"1/{1 / value:,.0f}×"
    number, space, symbol = format_value(value, unit).partition(" ")
    if "." in number and "e" not in number:
        number = number.rstrip("0").rstrip(".")
    return escape_plotly(number + ("" if symbol == "×" else space) + symbol)
