"""Figures with a row for each case: memory, and the distribution of samples."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from fused.perf import theme
from fused.perf.figures.selection import Source, snapshot, where
from fused.perf.results.table import clean_samples
from fused.text.escape import escape_plotly
from fused.text.units import count, format_value

_MAX_ROWS = 30
_DRAWN_SAMPLES = 400


def memory(
    source: Source,
    benchmark: str | None = None,
    *,
    machine: str | None = None,
    commit: str | None = None,
) -> go.Figure:
    """Peak memory by case, with the count of allocations and the memory held between calls.

    Args:
        source: A table of results, a comparison or an analysis.
        benchmark: Part of the name of the benchmarks to show.
        machine: Part of a machine's name.
        commit: The commit to show, by default the latest.

    Example:
        >>> table = fused.race(torch.tanh, torch.Tensor.tanh, shapes=[(8,), (64,)], seconds=0.05)
        >>> figure = fused.perf.figures.memory(table)
    """
    rows = snapshot(source, benchmark, machine, commit)
    peak = rows["value"].where(rows["unit"] == "bytes")
    if "peak_bytes" in rows:
        peak = peak.fillna(rows["peak_bytes"])
    rows = rows.assign(peak_=peak).dropna(subset="peak_")
    if rows.empty:
        return theme.empty_figure("Memory", "No benchmark here records bytes.")
    figure, groups = _rows_figure("Peak memory", rows, 20)
    shown = pd.concat([group for *_, group in groups])
    totals = shown["peak_"] + shown.reindex(columns=["held_bytes"])["held_bytes"].fillna(0)
    # Implementations are drawn against each other, since the cases' sizes lie far apart.
    is_relative = len(groups) > 1
    if is_relative:
        totals = (totals / totals.groupby(shown["row_"]).transform("max")).fillna(0)
    for impl, colour, group in groups:
        counts = group.reindex(columns=["peak_", "held_bytes", "allocations"])
        labels = [_memory_label(*each) for each in counts.to_numpy()]
        figure.add_bar(
            x=totals[group.index],
            y=group["row_"],
            orientation="h",
            name=escape_plotly(impl),
            marker_color=colour,
            text=labels,
            textposition="outside",
            constraintext="none",
            textfont_size=11,
            cliponaxis=False,
            hovertext=[theme.hover(*each) for each in zip(group["name"], labels, strict=True)],
            hoverinfo="text",
        )
    top = totals.max() or 1
    axis: dict[str, object]
    if is_relative:
        axis = {"tickvals": [0, 0.25, 0.5, 0.75, 1], "tickformat": ".0%"}
        axis["title"] = "of the case's largest"
    else:
        ticks = np.arange(9) * max(2 ** np.floor(np.log2(abs(top) / 3)), 1)
        axis = {"tickvals": ticks, "ticktext": [theme.tick_text(tick, "bytes") for tick in ticks]}
    axis["range"] = [0, 1.4 * top]  # with room for the longest bar's label
    figure.update_layout(xaxis=axis, bargap=0.25)
    return figure


def distributions(
    source: Source,
    benchmark: str | None = None,
    *,
    machine: str | None = None,
    commit: str | None = None,
) -> go.Figure:
    """Every stored sample of each case, with its quartiles. Two clumps mean two speeds.

    Args:
        source: A table of results, a comparison or an analysis.
        benchmark: Part of the name of the benchmarks to show.
        machine: Part of a machine's name.
        commit: The commit to show, by default the latest.

    Example:
        >>> table = fused.race(torch.tanh, torch.Tensor.tanh, shapes=[(8,), (64,)], seconds=0.05)
        >>> figure = fused.perf.figures.distributions(table)
    """
    rows = snapshot(source, benchmark, machine, commit)
    rows = rows.assign(samples=rows["samples"].map(clean_samples))
    rows = rows[np.array([len(samples) > 1 for samples in rows["samples"]], bool)]
    if rows.empty:
        return theme.empty_figure(
            "Samples",
            "None are stored here; asv needs --record-samples, pytest --benchmark-save-data.",
        )
    unit = rows["unit"].iloc[0]
    figure, groups = _rows_figure("Samples", rows[rows["unit"] == unit], 22)
    # Cases far apart would each shrink to a dot, so each is then drawn against its own median.
    typical = pd.concat([group for *_, group in groups]).groupby("row_")["value"].first()
    is_relative = typical.min() > 0 and typical.max() > 5 * typical.min()
    drawn = []
    for impl, colour, group in groups:
        thinned = [each[:: len(each) // _DRAWN_SAMPLES + 1] for each in group["samples"]]
        y = np.repeat(group["row_"].to_numpy(), [len(each) for each in thinned])
        x = np.concatenate(thinned) / (typical[y].to_numpy() if is_relative else 1)
        drawn += [x.min(), x.max()]
        figure.add_box(
            x=x,
            y=y,
            orientation="h",
            name=escape_plotly(impl),
            boxpoints="all",
            pointpos=0,
            jitter=0.7,
            marker={"color": colour, "size": 3.5, "opacity": 0.55},
            line={"color": colour, "width": 1},
            fillcolor="rgba(0,0,0,0)",
            hoveron="points",
            hoverinfo="text",
            hovertext=[escape_plotly(format_value(v, unit)) for v in np.concatenate(thinned)],
        )
    axis = theme.log_axis(drawn, "×" if is_relative else unit) if min(drawn) > 0 else {}
    reference = f"{groups[0][0]}'s" if len(groups) > 1 else "the case's"
    title = f"as a multiple of {reference} median" if is_relative else None
    figure.update_layout(xaxis=axis | {"title": title}, boxmode="group", boxgap=0.2)
    between = np.arange(len(typical)) + 0.5
    figure.update_yaxes(minor={"tickvals": between, "showgrid": True, "gridcolor": theme.GRID})
    return figure


def _rows_figure(
    title: str, rows: pd.DataFrame, pitch: int
) -> tuple[go.Figure, list[tuple[str, str, pd.DataFrame]]]:
    """The empty figure, and for each implementation its name, its colour and its rows."""
    is_race = (rows["format"] == "fused").all() and "impl" in rows
    cases = rows["benchmark" if is_race else "name"].astype(str)
    names = list(cases.unique())
    rows = rows.assign(row_=cases.map({name: i for i, name in enumerate(names)}))
    rows = rows[rows["row_"] < _MAX_ROWS].reset_index(drop=True)
    impls = rows["impl"].astype(str) if is_race else pd.Series("", rows.index)
    colours = theme.colours_of(impls)
    groups = [
        (str(impl), colours[str(impl)], group) for impl, group in rows.groupby(impls, sort=False)
    ]
    more = f" · {_MAX_ROWS} of {len(names)} cases" if len(names) > _MAX_ROWS else ""
    names = names[:_MAX_ROWS]
    height = theme.rows_height(len(names), pitch * len(groups) + 4)
    figure = theme.new_figure(title, where(rows) + more, height)
    figure.update_layout(yaxis=theme.rows_axis(names), showlegend=len(groups) > 1)
    return figure, groups


def _memory_label(peak: float, held: float, allocations: float) -> str:
    label = format_value(peak, "bytes")
    if allocations >= 0:
        label += f" in {count(round(allocations), 'allocation')}"
    return f"{label} + {format_value(held, 'bytes')} held" if held > 0 else label
