"""The roofline: how near each case comes to what the machine can do."""

import json

import plotly.graph_objects as go

from fused.machine import describe_machine
from fused.perf import theme
from fused.perf.comparison.model import COPY
from fused.perf.figures.ceilings import Ceilings, measure_ceilings
from fused.perf.figures.selection import Source, snapshot, table_of, where
from fused.text.escape import escape_plotly
from fused.text.units import format_number, format_value

_GIGA = 1e9


def roofline(
    source: Source, benchmark: str | None = None, *, ceilings: Ceilings | None = None
) -> go.Figure:
    """Arithmetic rate against intensity, for the cases that declare their bytes and flops.

    Args:
        source: A table of results, a comparison or an analysis.
        benchmark: Part of the name of the benchmarks to show.
        ceilings: Without them, this machine's are measured, on as many threads as the results used.

    Example:
        >>> table = fused.bench("sweep softmax float32 forward 128x768", seconds=0.05)
        >>> figure = fused.perf.figures.roofline(table)
    """
    table = table_of(source)
    # Before a machine is chosen, since the newest one may have no such case.
    declared = table.reindex(columns=["bytes_moved", "flops", "value"]).gt(0).all(axis=1)
    if "impl" in table:  # A copy moves a case's bytes, and does none of its arithmetic.
        declared &= table["impl"].astype(object) != COPY
    rows = snapshot(table[declared & (table["unit"] == "seconds")], benchmark, None)
    if rows.empty:
        return theme.empty_figure("Roofline", "No case here declares its bytes and flops.")
    about = where(rows)
    if ceilings is None:
        context = json.loads(rows["context"].iloc[-1])
        here = describe_machine()
        ceilings = measure_ceilings(max(1, min(int(context.get("threads", 1)), here.cores)))
        if context.get("device") or context.get("cpu") != here.cpu:
            about += f" · but the roofs are those of this {here.cpu}"
    figure = theme.new_figure("Roofline", about, 520)
    rows = rows.assign(
        intensity_=rows["flops"] / rows["bytes_moved"], rate_=rows["flops"] / rows["value"] / _GIGA
    )
    left = rows["intensity_"].min() / 2
    right = 2 * max(rows["intensity_"].max(), ceilings.flops / ceilings.memory)
    for name, bandwidth, dash in (
        ("memory", ceilings.memory, "solid"),
        ("cache", ceilings.cache, "dot"),
    ):
        if bandwidth:
            x = [left, max(left, ceilings.flops / bandwidth), right]
            figure.add_scatter(
                x=x,
                y=[min(each * bandwidth, ceilings.flops) / _GIGA for each in x],
                mode="lines",
                name=f"{name}, {format_number(bandwidth / _GIGA)} GB/s",
                line={"color": theme.INK, "width": 1.5, "dash": dash},
                hoverinfo="skip",
            )
    figure.add_scatter(
        x=[right],
        y=[ceilings.flops / _GIGA],
        mode="text",
        text=f"float32 matrix product, {format_number(ceilings.flops / _GIGA)} GFLOP/s",
        textposition="top left",
        showlegend=False,
        hoverinfo="skip",
    )
    series = rows["format"].astype(object)
    series = (rows["impl"].astype(object).fillna(series) if "impl" in rows else series).map(str)
    colours = theme.colours_of(series)
    for i, (impl, group) in enumerate(rows.groupby(series, sort=False)):
        figure.add_scatter(
            x=group["intensity_"],
            y=group["rate_"],
            mode="markers",
            name=escape_plotly(str(impl)),
            marker={
                "color": colours[str(impl)],
                "symbol": theme.SYMBOLS[i % len(theme.SYMBOLS)],
                "size": 9,
                "opacity": 0.85,
            },
            hovertext=[
                theme.hover(
                    row["name"],
                    f"{format_value(row['value'])}, {format_number(row['rate_'])} GFLOP/s",
                    f"{format_number(row['bytes_moved'] / row['value'] / _GIGA)} GB/s of "
                    f"{format_value(row['bytes_moved'], 'bytes')}",
                )
                for row in group.to_dict("records")
            ],
            hoverinfo="text",
        )
    rates = [*rows["rate_"], ceilings.flops / _GIGA, left * ceilings.memory / _GIGA]
    figure.update_layout(
        xaxis=theme.log_axis([left, right], "") | {"title": "flops for each byte moved"},
        yaxis=theme.log_axis(rates, "") | {"title": "GFLOP/s"},
    )
    return figure
