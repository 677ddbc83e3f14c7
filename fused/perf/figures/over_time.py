"""Figures of results across commits."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from fused.perf import theme
from fused.perf.figures.selection import Source, analysis_of, matching
from fused.perf.regressions.analysis import Analysis
from fused.perf.regressions.attribution import Change
from fused.perf.regressions.describe import describe_change, kind_of, range_of, size_of
from fused.perf.regressions.histories import History, StoredCommit
from fused.perf.regressions.level_line import level_line, place_of
from fused.perf.results.readers.run import Role
from fused.text.escape import escape_plotly
from fused.text.names import short_names, split_name
from fused.text.units import count, format_change, format_speedup, format_value, scale_for

_HEATMAP_COMMITS = 600
# The orders of the first and the last commit to show.
Span = tuple[float, float]
_ALL = (-math.inf, math.inf)


def history(
    source: Source,
    benchmark: str | None = None,
    *,
    machine: str | None = None,
    commit: str | None = None,
) -> go.Figure:
    """One case's values commit by commit, with its levels, its steps and its control.

    Among the cases that match, it shows the one with the weightiest finding, so with no name it
    shows the worst regression. Where the runs' speed was taken out, buttons switch to the values as
    they were measured.

    Args:
        source: A table of results, a comparison or an analysis.
        benchmark: Part of the name of the benchmarks to show.
        machine: Part of a machine's name.
        commit: One to mark with a line.

    Example:
        >>> table = fused.perf.load("results/asv")
        >>> figure = fused.perf.figures.history(table, "bias_gelu")
    """
    analysis = analysis_of(source)
    candidates = ranked(analysis, benchmark, machine)
    if not candidates:
        return theme.empty_figure("History", "There are no results to show.")
    figure = history_of(analysis, candidates[0])
    for i, order in enumerate(candidates[0].orders.tolist()):
        each = analysis.commits[order]
        if commit and (each.label == commit or (each.hash or "").startswith(commit)):
            mark_commits(figure, {i: ""})
    return figure


def mark_commits(figure: go.Figure, words: dict[int, str]) -> None:
    """A line at each position. The words face away from each other."""
    for at, word in words.items():
        line = {"color": theme.MUTED, "width": 1, "dash": "dot"}
        figure.add_shape(type="line", x0=at, x1=at, yref="paper", y0=0, y1=1, line=line)
        if word:
            side = "right" if at == min(words) else "left"
            place = {"x": at, "xanchor": side, "yref": "paper", "y": 0, "yanchor": "bottom"}
            figure.add_annotation(
                text=word, showarrow=False, bgcolor="white", opacity=0.85, **place
            )


def history_of(analysis: Analysis, shown: History, span: Span = _ALL) -> go.Figure:
    commits = [analysis.commits[order] for order in shown.orders.tolist()]
    within = (span[0] <= shown.orders) & (shown.orders <= span[1])
    if not within.any():
        return theme.empty_figure(split_name(shown.name)[1], "It was not run in this range.")
    finite = shown.values[np.isfinite(shown.values)]
    divisor, symbol = scale_for(float(np.median(finite)) if len(finite) else 0, shown.unit)
    modules, title = split_name(shown.name)
    about = (modules.rstrip(".:"), shown.machine, count(int(within.sum()), "commit"))
    figure = theme.new_figure(theme.shorten(title, 80), " · ".join(filter(None, about)))

    def add_points(name: str, values: np.ndarray, colour: str) -> None:
        in_range = np.where(within, values, np.nan)
        _add_points(figure, name, in_range, commits, shown.unit, divisor, colour)

    for control in analysis.histories:
        if (control.name, control.machine) == (shown.control, shown.machine):
            values = pd.Series(control.values, control.orders).reindex(shown.orders).to_numpy()
            add_points("control", values, theme.PALETTE[1])
    add_points("measured", shown.values, theme.NEUTRAL)
    if shown.net is not None:
        name = f"net of {shown.net_of}"
        add_points(name, shown.net, theme.NEUTRAL)
        _add_views(figure, name)
    line = level_line(shown, analysis.changes_of(shown))
    figure.add_scatter(
        x=[place for place, _ in line],
        y=[level / divisor for _, level in line],
        mode="lines",
        name="level",
        line={"color": theme.INK, "width": 1.5},
        hoverinfo="skip",
    )
    _add_changes(figure, analysis.changes_of(shown), shown, analysis, divisor)
    if len(failed := np.flatnonzero(shown.failed)):
        figure.add_scatter(
            x=failed,
            y=np.full(len(failed), finite.min() / divisor if len(finite) else 0),
            mode="markers",
            name="failed",
            marker={"symbol": "x-thin", "line": {"color": theme.WORSE, "width": 1.5}},
            hovertext=[theme.hover("failed", *_about(commits[i])) for i in failed],
            hoverinfo="text",
        )
    is_wide = len(finite) and finite.min() > 0 and finite.max() > 20 * finite.min()
    yaxis: dict[str, Any] = {"ticksuffix": escape_plotly(f" {symbol}")}
    if is_wide:
        yaxis = theme.log_axis(finite.tolist(), shown.unit)
        yaxis["tickvals"] = [tick / divisor for tick in yaxis["tickvals"]]
    first, last = np.flatnonzero(within)[[0, -1]].tolist()
    figure.update_layout(xaxis=_commit_axis(commits, first, last), yaxis=yaxis)
    return figure


def heatmap(
    source: Source,
    benchmark: str | None = None,
    *,
    machine: str | None = None,
    rows: int = 40,
) -> go.Figure:
    """Cases by commit on one machine, each against its own median. Those that changed come first.

    A row that changes colour and stays so has a step. A vertical stripe is a slow or fast run.

    Args:
        source: A table of results, a comparison or an analysis.
        benchmark: Part of the name of the benchmarks to show.
        machine: Part of a machine's name.
        rows: The most cases to show.

    Example:
        >>> table = fused.perf.load("results/asv")
        >>> figure = fused.perf.figures.heatmap(table)
    """
    analysis = analysis_of(source)
    candidates = heatmap_rows(ranked(analysis, benchmark, machine))
    cases = [each for each in candidates if each.machine == candidates[0].machine]
    return heatmap_of(analysis, cases, rows)[0]


def heatmap_rows(cases: Sequence[History]) -> list[History]:
    return [each for each in cases if (each.values > 0).sum() > 1]


def heatmap_of(
    analysis: Analysis, cases: Sequence[History], rows: int = 40, span: Span = _ALL
) -> tuple[go.Figure, list[int]]:
    """And the commit at each position."""
    cases = heatmap_rows(cases)
    shown = cases[:rows]
    orders = np.unique(np.concatenate([[], *(each.orders[each.values > 0] for each in shown)]))
    orders = orders[(span[0] <= orders) & (orders <= span[1])][-_HEATMAP_COMMITS:].astype(int)
    if not len(orders):
        return theme.empty_figure("Benchmarks by commit", "No case has results at two commits."), []
    commits = [analysis.commits[order] for order in orders.tolist()]
    values = np.array([pd.Series(h.values, h.orders).reindex(orders).to_numpy() for h in shown])
    values[~(values > 0)] = np.nan
    ratios = values / np.array([[np.median(each.values[each.values > 0])] for each in shown])
    badness = np.log(ratios) * np.array([[-1 if h.higher_is_better else 1] for h in shown])
    reach = float(np.clip(np.nanquantile(np.abs(badness), 0.97), 0.05, math.log(2)))
    figure = theme.new_figure(
        "Benchmarks by commit",
        f"{shown[0].machine} · {len(shown)} of {len(cases)} cases · each against its own median",
        theme.rows_height(len(shown), 17),
    )
    labels = short_names([each.name for each in shown])
    size = format_speedup(math.exp(reach))
    figure.add_heatmap(
        z=badness.astype(np.float32),
        zmin=-reach,
        zmax=reach,
        colorscale=theme.DIVERGING,
        colorbar={"thickness": 10, "outlinewidth": 0, "len": 160, "lenmode": "pixels"}
        | {"y": 1, "yanchor": "top", "tickvals": [-reach, 0, reach]}
        | {"ticktext": [f"{size} better", "median", f"{size} worse"]},
        ygap=1,
        hoverongaps=False,
        hoverinfo="text",
        text=[
            [
                theme.hover(
                    f"{format_value(value, each.unit)} ({format_change(ratio)})",
                    label,
                    *_about(commit),
                )
                if value > 0
                else ""
                for value, ratio, commit in zip(values[i], ratios[i], commits, strict=True)
            ]
            for i, (each, label) in enumerate(zip(shown, labels, strict=True))
        ],
    )
    axis = _commit_axis(commits, 0, len(commits) - 1, most_ticks=4)
    figure.update_layout(xaxis=axis, yaxis=theme.rows_axis(labels))
    figure.update_yaxes(tickfont_size=11)
    return figure, orders.tolist()


def changes_by_weight(analysis: Analysis) -> dict[tuple[str, str], list[Change]]:
    """By name and machine. Regressions come first, among the keys and in each list."""
    changes: dict[tuple[str, str], list[Change]] = {}
    for finding in (*analysis.regressions, *analysis.findings):
        for change in finding.changes:
            changes.setdefault((change.name, change.machine), []).append(change)
    return changes


def ranked(analysis: Analysis, benchmark: str | None, machine: str | None) -> list[History]:
    """The matching histories: regressions, then other changes, then the longest."""
    names = set(matching(benchmark, (each.name for each in analysis.histories), "benchmark"))
    machines = matching(machine, (each.machine for each in analysis.histories), "machine")
    rank = {key: place for place, key in enumerate(changes_by_weight(analysis))}
    return sorted(
        (each for each in analysis.histories if each.name in names and each.machine in machines),
        key=lambda each: (
            rank.get((each.name, each.machine), len(rank)),
            each.role is not Role.MEASURED,
            -np.isfinite(each.values).sum(),
        ),
    )


def _add_points(
    figure: go.Figure,
    name: str,
    values: np.ndarray,
    commits: list[StoredCommit],
    unit: str,
    divisor: float,
    colour: str,
) -> None:
    figure.add_scatter(
        x=np.arange(len(values)),
        y=values / divisor,
        mode="markers",
        name=name,
        marker={"color": colour, "size": 5 if len(values) > 80 else 7, "opacity": 0.8},
        hovertext=[
            theme.hover(format_value(value, unit), *_about(commit))
            for value, commit in zip(values.tolist(), commits, strict=True)
        ],
        hoverinfo="text",
    )


def _add_views(figure: go.Figure, net: str) -> None:
    """Buttons for the last trace, which is shown first, and for those before it."""
    traces = list(range(len(figure.data)))
    is_net = [i == traces[-1] for i in traces]
    views = {net.capitalize(): is_net, "As measured": [not each for each in is_net]}
    for trace, visible in zip(figure.data, is_net, strict=True):
        trace.visible = visible
    buttons = [
        {"label": label, "method": "restyle", "args": [{"visible": visible}, traces]}
        for label, visible in views.items()
    ]
    place = {"x": 0, "xanchor": "left", "y": 1.01, "yanchor": "bottom"}
    menu = {"type": "buttons", "direction": "right", "buttons": buttons, **place}
    figure.update_layout(updatemenus=[menu], margin_t=112)


def _add_changes(
    figure: go.Figure, changes: list[Change], shown: History, analysis: Analysis, divisor: float
) -> None:
    kinds = {
        "worse": (theme.WORSE, "diamond"),
        "better": (theme.BETTER, "circle"),
        "elsewhere": (theme.MUTED, "square"),
    }
    for kind, (colour, symbol) in kinds.items():
        own = [change for change in changes if kind_of(change) == kind]
        if not own:
            continue
        figure.add_scatter(
            x=[place_of(change, shown) - 0.5 for change in own],
            y=[change.after / divisor for change in own],
            mode="markers+text",
            name=kind.replace("elsewhere", "another cause"),
            marker={
                "color": colour,
                "symbol": symbol,
                "size": 12,
                "line": {"color": "white", "width": 1.5},
            },
            text=[
                escape_plotly(size_of(change) + (" confirmed" if change.confirmed else ""))
                for change in own
            ],
            textposition=["top left" if c.after > c.before else "bottom left" for c in own],
            textfont={"color": colour, "weight": 700, "size": 13, "shadow": "auto"},
            cliponaxis=False,
            hovertext=[
                theme.hover(
                    *describe_change(change),
                    *_about(change.culprit or analysis.commits[change.order]),
                    range_of(change, analysis),
                )
                for change in own
            ],
            hoverinfo="text",
        )


def _about(commit: StoredCommit) -> tuple[str, str | None]:
    return f"{commit.label} · {commit.date[:10]}" if commit.date else commit.label, commit.subject


def _commit_axis(
    commits: list[StoredCommit], first: int, last: int, most_ticks: int = 6
) -> dict[str, object]:
    """Commits are evenly spaced: dates bunch up, tie, and run backwards after a rebase.

    Plotly places the ticks, so that a zoom gets new ones, and each is named after its commit.
    """
    labels = [(theme.shorten(each.label, 18), each.date or "") for each in commits]
    return {
        "tickformat": "~f",
        "labelalias": {
            str(i): f"{escape_plotly(label)}<br>{date[:10]}"
            for i, (label, date) in enumerate(labels)
        }
        | {f"{i}.5": " " for i in range(len(labels))},
        **({"dtick": 1} if last - first < most_ticks else {"nticks": most_ticks + 1}),
        "range": [first - 0.5, last + 0.5],
        "minallowed": -0.5,
        "maxallowed": len(commits) - 0.5,
        "showgrid": False,
        "showline": True,
        "tickangle": 0,
        "ticks": "outside",
    }
