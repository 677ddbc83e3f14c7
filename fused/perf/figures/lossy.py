"""What each lossy side of a race gains and loses."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle

import plotly.graph_objects as go

from fused.perf import theme
from fused.perf.comparison.model import ComparisonData, Row
from fused.perf.figures.generation import format_of
from fused.text.escape import escape_plotly

_TITLE = "Speed against loss, for every engine"
_NOTHING = "These comparisons have no row of `fused bench --weights` or `--activations`."
_MEASURES = {"kl": "mean KL divergence from float32", "cosine": "1 - cosine with float32"}
_LEAST_LOSS = 1e-7  # The axis is logarithmic.


@dataclass(frozen=True)
class _Point:
    side: str
    work: str  # the row's name, without its format
    measure: str
    loss: float
    speed_up: float


def _points(row: Row) -> Iterator[_Point]:
    measure = next((name for name in _MEASURES if name in row.params), None)
    if not (measure and row.base and row.head and "weights" in row.params):
        return
    label = format_of(row)
    work = "".join(row.name.rsplit(f" {label}", 1)).rpartition("/")[2]
    sides = [(f"fused {label}", measure, row.head)]
    sides += ((p.name, f"{measure} of {p.name}", p.measurement) for p in row.peers if p.measurement)
    for side, key, timed in sides:
        if key in row.params:
            loss = float(row.params[key]) if measure == "kl" else 1 - float(row.params[key])
            yield _Point(side, work, measure, max(loss, _LEAST_LOSS), row.base.value / timed.value)


def engines_against_loss(*comparisons: ComparisonData) -> go.Figure:
    """Each lossy side's speed-up over eager and its distance from float32, ours and the peers'.

    Args:
        comparisons: Runs of `fused bench --model` with `--weights` or `--activations`.

    Example:
        >>> run = fused.perf.Comparison.load("results/bench/generation-smollm2-1-thread.json.gz")
        >>> figure = fused.perf.figures.engines_against_loss(run)
    """
    rows = (row for comparison in comparisons for row in comparison.rows)
    points = list(dict.fromkeys(point for row in rows for point in _points(row)))
    if not points:
        return theme.empty_figure(_TITLE, _NOTHING)
    figure = theme.new_figure(_TITLE, str(comparisons[0].machine or ""), 460)
    symbols = dict(zip(dict.fromkeys(point.work for point in points), cycle(theme.SYMBOLS)))
    for side, colour in theme.colours_of(point.side for point in points).items():
        own = [point for point in points if point.side == side]
        figure.add_scatter(
            x=[point.loss for point in own],
            y=[point.speed_up for point in own],
            hovertext=[theme.hover(side, point.work) for point in own],
            name=escape_plotly(side),
            mode="markers",
            marker={"color": colour, "size": 10, "symbol": [symbols[p.work] for p in own]},
            cliponaxis=False,
        )
    theme.name_symbols(figure, symbols)
    measures = dict.fromkeys(_MEASURES[point.measure] for point in points)
    figure.update_layout(legend=theme.LEGEND_BESIDE)
    figure.update_xaxes(type="log", dtick=1, exponentformat="power", title=", or ".join(measures))
    return figure.update_yaxes(title="speed-up over eager", ticksuffix="×", rangemode="tozero")
