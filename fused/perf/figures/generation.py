"""The speed of generation, against what it loses and against the memory's bandwidth."""

from collections.abc import Iterator
from itertools import cycle

import plotly.graph_objects as go

from fused.perf import theme
from fused.perf.comparison.model import ComparisonData, Row
from fused.text.escape import escape_plotly

_READING = "reading the weights"
_NOTHING = "These comparisons have no row of `fused bench --generate`."


def format_of(row: Row) -> str:
    return row.params.get("format", row.params["weights"])


def _steps(comparisons: tuple[ComparisonData, ...]) -> Iterator[tuple[str, Row, float, float]]:
    """Each row of a later token, with its model and prompt, its time, and that of its weights."""
    for row in (row for each in comparisons for row in each.rows):
        floor = next((peer.measurement for peer in row.peers if peer.name == _READING), None)
        if floor and row.head and "weights" in row.params:
            series = row.name.partition(f" {format_of(row)},")[0]
            yield series, row, row.head.value, floor.value


def _figure(title: str, comparisons: tuple[ComparisonData, ...], x: str) -> go.Figure:
    """`x` is "kl" or "floor"."""
    steps = list(_steps(comparisons))
    if not steps:
        return theme.empty_figure(title, _NOTHING)
    figure = theme.new_figure(title, str(comparisons[0].machine or ""), 460)
    formats = dict.fromkeys(format_of(row) for _, row, *_ in steps)
    symbols = dict(zip(formats, cycle(theme.SYMBOLS)))
    for name, colour in theme.colours_of(list(dict.fromkeys(step[0] for step in steps))).items():
        own = [step[1:] for step in steps if step[0] == name]
        figure.add_scatter(
            x=[float(row.params.get(x, 0)) if x == "kl" else 1 / floor for row, _, floor in own],
            y=[1 / seconds for _, seconds, _ in own],
            hovertext=[theme.hover(row.name, *(row.note or "").split("; ")) for row, *_ in own],
            name=escape_plotly(theme.shorten(name, 44)),
            mode="markers",
            marker={"color": colour, "size": 9}
            | {"symbol": [symbols[format_of(row)] for row, *_ in own]},
            cliponaxis=False,
        )
    theme.name_symbols(figure, symbols)
    speeds = theme.log_axis((1 / seconds for *_, seconds, _ in steps), "")
    figure.update_layout(legend=theme.LEGEND_BESIDE)
    return figure.update_yaxes(speeds, title="steps a second")


def speed_against_loss(*comparisons: ComparisonData) -> go.Figure:
    """For each format of the weights, its speed and its KL divergence from float32.

    Args:
        comparisons: Runs of `fused bench --generate`.

    Example:
        >>> run = fused.perf.Comparison.load("results/bench/generation-smollm2-1-thread.json.gz")
        >>> figure = fused.perf.figures.speed_against_loss(run)
    """
    figure = _figure("What narrow weights gain and lose", comparisons, "kl")
    return figure.update_xaxes(title="mean KL divergence from float32") if figure.data else figure


def speed_against_bandwidth(*comparisons: ComparisonData) -> go.Figure:
    """The speed of generation, against that of reading the weights.

    On the dotted line, a step takes as long as summing its weights once.

    Args:
        comparisons: Runs of `fused bench --generate`.

    Example:
        >>> run = fused.perf.Comparison.load("results/bench/generation-smollm2-1-thread.json.gz")
        >>> figure = fused.perf.figures.speed_against_bandwidth(run)
    """
    figure = _figure("Generation against the memory's bandwidth", comparisons, "floor")
    if rates := [1 / floor for *_, floor in _steps(comparisons)]:
        ends, line = [0.8 * min(rates), 1.25 * max(rates)], {"dash": "dot", "color": "grey"}
        figure.add_scatter(x=ends, y=ends, mode="lines", line=line, name=_READING)
        figure.update_xaxes(theme.log_axis(ends, ""), title="readings of the weights a second")
    return figure
