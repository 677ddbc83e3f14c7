"""What each stage of an optimisation adds to the one before it."""

from itertools import pairwise

import plotly.graph_objects as go

from fused.perf import theme
from fused.perf.comparison.model import ComparisonData, Row
from fused.text.escape import escape_plotly
from fused.text.units import format_change, format_value


def stages(comparison: ComparisonData) -> go.Figure:
    """For each case, the time that is left after each stage, and what that stage took off.

    The stages are the base, then the further implementations in order, then the head.

    Args:
        comparison: From `fused.bench("ablation")`.

    Example:
        >>> table = fused.bench("ablation deep_and_wide", seconds=0.05)
        >>> figure = fused.perf.figures.stages(table)
    """
    title = "What each stage adds"
    timed = {row.name: times for row in comparison.rows if (times := _times(row, comparison))}
    if not timed:
        return theme.empty_figure(title, "No case here was timed in stages.")
    names = list(dict.fromkeys(name for times in timed.values() for name in times))
    height = theme.rows_height(len(timed), 24 * len(names) + 16)
    figure = theme.new_figure(title, str(comparison.machine or ""), height)
    labels = [_labels(times) for times in timed.values()]
    shares = [
        {name: time / next(iter(times.values())) for name, time in times.items()}
        for times in timed.values()
    ]
    for name, colour in theme.colours_of(names).items():
        figure.add_bar(
            x=[each.get(name) for each in shares],
            y=list(range(len(timed))),
            orientation="h",
            name=escape_plotly(name),
            marker_color=colour,
            text=[escape_plotly(each.get(name, "")) for each in labels],
            textposition="outside",
            constraintext="none",
            cliponaxis=False,
            hoverinfo="text",
        )
    axis = {"tickformat": ".0%", "title": escape_plotly(f"of {names[0]}'s time")}
    top = max(share for each in shares for share in each.values())
    figure.update_layout(xaxis=axis | {"range": [0, 1.4 * top]}, yaxis=theme.rows_axis([*timed]))
    return figure


def _times(row: Row, comparison: ComparisonData) -> dict[str, float]:
    between = {peer.name: peer.measurement.value for peer in row.peers if peer.measurement}
    if not (between and row.base and row.head and row.base.value):
        return {}
    return {comparison.base.label: row.base.value, **between, comparison.head.label: row.head.value}


def _labels(times: dict[str, float]) -> dict[str, str]:
    labels = {name: format_value(time) for name, time in times.items()}
    for (before, earlier), (name, time) in pairwise(times.items()):
        labels[name] += f", {format_change(time / earlier)} on {before}"
    return labels
