"""The speed-ups of a comparison, and a row's flame graph, as plotly figures."""

from dataclasses import replace

import plotly.graph_objects as go

from fused.perf import theme
from fused.perf.comparison.model import ComparisonData, Kind, Ratio, Row, Verdict
from fused.perf.comparison.render.flame import bars_of
from fused.perf.comparison.render.layout import lay_out
from fused.perf.outputs.cell import is_in_notebook
from fused.text.escape import escape_plotly
from fused.text.tables.html import to_html
from fused.text.tables.terminal import to_text
from fused.text.units import format_bounds, format_gain, format_value

_COLOURS = {Verdict.FASTER: theme.BETTER, Verdict.SLOWER: theme.WORSE}
_FLAMES = 5


def speedups(comparison: ComparisonData) -> go.Figure:
    """Each case's speed-up with its interval, and against the fastest peer where peers ran.

    Args:
        comparison: From `race`, `bench` or `compare`.

    Example:
        >>> table = fused.race(torch.tanh, torch.Tensor.tanh, shapes=[(8,), (64,)], seconds=0.05)
        >>> figure = fused.perf.figures.speedups(table)
    """
    base, head = comparison.base.label, comparison.head.label
    title = f"Speed-up of {head} over {base}"
    drawn = [(row, row.speedup) for row in comparison.rows if row.speedup and not row.differs]
    differing = sum(row.differs for row in comparison.rows)
    if differing and not drawn:
        return theme.empty_figure(title, "There is none to show, since their results differ.")
    if not drawn:
        return theme.empty_figure(title, "No case was measured on both sides.")
    if comparison.kind is not Kind.IMPLEMENTATIONS:
        drawn.sort(key=lambda pair: pair[1].estimate)
    about = [f"{100 * comparison.confidence:g}% intervals", str(comparison.machine or "")]
    if differing:
        about.append(f"{differing} whose results differ not shown")
    if left_out := len(comparison.rows) - len(drawn) - differing:
        about.append(f"{left_out} without a ratio not shown")
    figure = theme.new_figure(title, " · ".join(filter(None, about)), theme.rows_height(len(drawn)))

    colours = [_COLOURS.get(row.verdict, theme.NEUTRAL) for row, _ in drawn]
    # Stems from 1×, since a bar on a logarithmic axis has no other honest start.
    for colour in dict.fromkeys(colours):
        rows = [i for i, each in enumerate(colours) if each == colour]
        figure.add_scatter(
            x=[x for i in rows for x in (1, drawn[i][1].estimate, None)],
            y=[y for i in rows for y in (i, i, None)],
            mode="lines",
            line={"color": colour, "width": 10},
            opacity=0.18,
            hoverinfo="skip",
            showlegend=False,
        )
    points = {
        i: (speedup, _describe(row, speedup, base, head)) for i, (row, speedup) in enumerate(drawn)
    }
    rivals = {}
    for i, (row, _) in enumerate(drawn):
        if (peer := row.fastest_peer) and peer.ratio:
            against = peer.ratio.inverse()
            rivals[i] = (
                against,
                theme.hover(row.name, f"{_interval(against)} over {peer.name or base}"),
            )
    _add_points(figure, points, f"over {base}", {"color": colours, "size": 9})
    if rivals:
        marker = {"color": theme.INK, "size": 8, "symbol": "diamond-open"}
        _add_points(figure, rivals, "over the fastest peer", marker)

    ratios = [ratio for ratio, _ in (*points.values(), *rivals.values())]
    extent = [0.95, 1.05, *(x for r in ratios for x in (r.low, r.estimate, r.high) if x)]
    figure.add_vline(1, line={"color": theme.MUTED, "width": 1})
    figure.update_layout(
        xaxis=theme.log_axis(extent, "×") | {"title": "← worse · speed-up · better →"},
        yaxis=theme.rows_axis([row.name for row, _ in drawn]),
        yaxis2=theme.rows_axis([format_gain(each.estimate, _loss(row)) for row, each in drawn])
        | {"overlaying": "y", "side": "right", "matches": "y", "tickmode": "array"},
        showlegend=bool(rivals),
    )
    if max(extent) / min(extent) < 2.5:
        figure.update_layout(xaxis={"tickvals": None, "ticktext": None, "ticksuffix": "×"})
    # An axis is drawn only if a trace uses it.
    figure.add_scatter(x=[1], y=[0], yaxis="y2", opacity=0, hoverinfo="skip", showlegend=False)
    return figure


def display_in_notebook(comparison: ComparisonData) -> None:
    """The tables, and then the first flame graphs as figures, since an export drops styles."""
    from IPython.display import display

    layout = lay_out(comparison)
    rows = [row for row in comparison.rows if row.breakdown and row.breakdown.frames]
    rows = sorted(rows, key=lambda row: -row.size)[:_FLAMES] if is_in_notebook() else []
    for row in rows:
        layout.details[row.name] = replace(layout.details[row.name], figure="")
    display({"text/html": to_html(layout), "text/plain": to_text(layout)}, raw=True)
    for row in rows:
        _flame(row).show()


def _flame(row: Row) -> go.Figure:
    assert row.breakdown is not None
    bars = bars_of(row.breakdown, "seconds" if row.unit == "seconds" else "bytes")
    depth = 1 + max((bar.depth for bar in bars), default=0)
    key = "Orange is worse and blue better: strong in itself, pale through what is below it."
    figure = theme.new_figure(f"Flame graph of {theme.shorten(row.name)}", key, 90 + 24 * depth)
    figure.add_bar(
        base=[bar.left for bar in bars],
        x=[bar.width for bar in bars],
        y=[bar.depth for bar in bars],
        width=0.94,
        orientation="h",
        marker_color=[f"rgba({bar.colour},{bar.strength:.2f})" for bar in bars],
        # About as many letters as fit, since plotly would shrink the rest to nothing.
        text=[escape_plotly(b.label[: int(130 * b.width)]) if b.width > 0.03 else "" for b in bars],
        textposition="inside",
        insidetextanchor="start",
        textangle=0,
        textfont_color=theme.INK,
        hovertext=[theme.hover(bar.figures) for bar in bars],
        hoverinfo="text",
    )
    figure.update_xaxes(visible=False, range=[0, 1])
    figure.update_yaxes(visible=False, range=[depth - 0.5, -0.5])
    return figure.update_layout(margin={"t": 78, "b": 12})


def _add_points(
    figure: go.Figure, points: dict[int, tuple[Ratio, str]], name: str, marker: dict[str, object]
) -> None:
    ratios = [ratio for ratio, _ in points.values()]
    figure.add_scatter(
        x=[ratio.estimate for ratio in ratios],
        y=list(points),
        mode="markers",
        name=escape_plotly(name),
        marker=marker,
        error_x={
            "array": [r.high - r.estimate if r.high else None for r in ratios],
            "arrayminus": [r.estimate - r.low if r.low else None for r in ratios],
            "color": theme.INK,
            "thickness": 1,
            "width": 3,
        },
        hovertext=[text for _, text in points.values()],
        hoverinfo="text",
    )


def _describe(row: Row, speedup: Ratio, base: str, head: str) -> str:
    sides = [
        f"{label}: {format_value(side.value, row.unit)}"
        for label, side in ((base, row.base), (head, row.head))
        if side
    ]
    return theme.hover(row.name, f"{_interval(speedup, _loss(row))}, {row.verdict}", *sides)


def _loss(row: Row) -> str:
    return "slower" if row.unit == "seconds" else "worse"


def _interval(ratio: Ratio, loss: str = "slower") -> str:
    size = format_gain(ratio.estimate, loss)
    if ratio.low and ratio.high:
        return f"{size} ({format_bounds(ratio.estimate, ratio.low, ratio.high)})"
    return size
