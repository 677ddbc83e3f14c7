"""Still pictures of our plotly figures, since plotly itself can draw only in a browser."""

import html
import io
import re
import threading
import warnings
from typing import Any

import numpy as np
import plotly.graph_objects as go
from matplotlib import colors, rc_context, ticker
from matplotlib.figure import Figure

_WIDTH, _DPI = 1000, 96
_POINTS = 72 / _DPI  # in a pixel
_MARKERS = {"square": "s", "diamond": "D", "triangle-up": "^", "triangle-down": "v"}
_MARKERS |= {"x": "X", "x-thin": "x", "star": "*", "diamond-open": "d"}
_MARKERS |= {"cross": "P", "pentagon": "p", "triangle-left": "<", "triangle-right": ">"}
_DASHES = {"dot": ":", "dash": "--"}
_STYLE: dict[Any, Any] = {"font.size": 9, "text.parse_math": False, "svg.fonttype": "none"}
_STYLE |= {f"axes.spines.{side}": False for side in ("left", "right", "top")}
_STYLE |= {"axes.edgecolor": "#c5ccd4", "axes.axisbelow": True, "grid.color": "#e8ebef"}
_STYLE |= {"xtick.major.size": 0, "ytick.major.size": 0, "legend.frameon": False}
_DRAWING = threading.Lock()  # The style is global, and the explorer draws in a thread.


def picture_of(figure: go.Figure, kind: str) -> bytes | None:
    """As `svg` or `png`. None if the figure was restyled with something that is not drawn here."""
    if any(shape.type != "line" for shape in figure.layout.shapes):
        return None
    # The warnings are of letters that its font lacks, and of labels that leave little room.
    with _DRAWING, rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        try:
            _draw(figure).savefig(buffer := io.BytesIO(), format=kind, dpi=1.5 * _DPI)
        except Exception:  # The figure itself must still be shown.
            return None
    return buffer.getvalue()


def _words(label: object) -> str:
    """A plotly label as plain text."""
    return html.unescape(re.sub("</?b>", "", str(label or "")).replace("<br>", "\n"))


def _draw(figure: go.Figure) -> Figure:
    layout = figure.layout
    height = layout.height or 440
    sheet = Figure((_WIDTH / _DPI, height / _DPI), _DPI, layout="constrained")
    sheet.set_layout_engine("constrained", rect=(0.01, 0, 0.98, 1 - 64 / height))
    sheet.text(0.012, 1 - 28 / height, _words(layout.title.text), size=12, weight="bold")
    sheet.text(0.012, 1 - 48 / height, _words(layout.title.subtitle.text), color="#5f6b7a")
    # By the number that follows x and y in the names of a panel's axes.
    numbers = dict.fromkeys((trace.xaxis or "x")[1:] for trace in figure.data)
    columns = min(len(numbers), 2)
    panels = {
        number: sheet.add_subplot(-(-len(numbers) // columns), columns, i)
        for i, number in enumerate(numbers, 1)
    }
    shown = [trace for trace in figure.data if trace.visible in (None, True)]
    abreast = [each for each in shown if each.type != "scatter" and layout.barmode != "overlay"]
    palette, legend = layout.template.layout.colorway, {}
    for i, trace in enumerate(shown):
        width = 0.8 / max(len(abreast), 1)
        offset = (i - (len(abreast) - 1) / 2) * width if abreast else 0
        axes = panels[(trace.xaxis or "x")[1:]]
        handle = _TRACES[trace.type](axes, trace, palette[i % len(palette)], offset, width)
        if handle and trace.name and trace.showlegend is not False:
            legend[_words(trace.name)] = handle
    for number, axes in panels.items():
        _scale(axes, "x", layout[f"xaxis{number}"])
        _scale(axes, "y", layout[f"yaxis{number}"])
    if has_labels_on_the_right := "yaxis2" in layout and layout.yaxis2.overlaying:
        _scale(panels[""].twinx(), "y", layout.yaxis2)
    for line in layout.shapes:
        axes, frame = _frame(panels, line)
        style = {"color": line.line.color, "ls": _DASHES.get(line.line.dash, "-"), "lw": 0.8}
        axes.plot([line.x0, line.x1], [line.y0, line.y1], transform=frame, **style)
    for note in layout.annotations:
        axes, frame = _frame(panels, note)
        across = note.xanchor or ("right" if note.x == 1 else "left")
        anchors = {"ha": across, "va": "top" if note.y else "bottom"}
        axes.text(note.x, note.y, _words(note.text), transform=frame, **anchors)
    if len(legend) > 1 and layout.showlegend is not False:
        place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
        if has_labels_on_the_right:  # Then it goes above, in one line.
            place = {"loc": "lower right", "bbox_to_anchor": (1, 1), "ncols": len(legend)}
        shown_legend = panels[[*numbers][columns - 1]].legend(legend.values(), legend, **place)
        shown_legend.set_in_layout(not has_labels_on_the_right)
    return sheet


def _frame(panels: dict[str, Any], item: Any) -> tuple[Any, Any]:
    """The panel of a line or a note, and its coordinates: those of the data or of the panel."""
    axes = panels[re.sub(r"\D", "", item.xref or "")]
    x, y = (bool(re.search("domain|paper", ref or "")) for ref in (item.xref, item.yref))
    frames = [
        [axes.transData, axes.get_xaxis_transform()],
        [axes.get_yaxis_transform(), axes.transAxes],
    ]
    return axes, frames[x][y]


def _scale(axes: Any, name: str, wanted: Any) -> None:
    axis, is_log = getattr(axes, f"{name}axis"), wanted.type == "log"
    axes.set(
        **{f"{name}scale": "log" if is_log else "linear", f"{name}label": _words(wanted.title.text)}
    )
    axes.autoscale(axis=name)  # The margins so far were those of a linear axis.
    limits = [
        10**end if is_log else end for end in wanted.range or ()
    ] or axis.get_view_interval().copy()
    axis.set_minor_locator(ticker.NullLocator())
    if wanted.ticktext is not None:
        axis.set_ticks(wanted.tickvals, [*map(_words, wanted.ticktext)])
    elif aliases := wanted.labelalias:
        axis.set_major_locator(ticker.MaxNLocator(wanted.nticks or 7, integer=True, min_n_ticks=1))
        axis.set_major_formatter(lambda tick, _: _words(aliases.get(f"{tick:g}")))
    else:
        spec, suffix = ".0%" if wanted.tickformat == ".0%" else ",.10g", _words(wanted.ticksuffix)
        axis.set_major_locator(
            ticker.AutoLocator()
            if wanted.tickvals is None
            else ticker.FixedLocator(wanted.tickvals)
        )
        axis.set_major_formatter(lambda tick, _: f"{tick:{spec}}{suffix}")
    axes.set(**{f"{name}lim": tuple(limits)})
    axis.grid(wanted.showgrid is not False)
    axis.set_visible(wanted.visible is not False)


def _each(value: Any, count: int) -> list[Any]:
    """Plotly takes one value for all the points, or one for each."""
    return list(value) if isinstance(value, tuple | np.ndarray) else [value] * count


def _colour(text: str) -> Any:
    parts = [*map(float, re.findall(r"[\d.]+", text))] if text.startswith("rgb") else ()
    return (*(part / 255 for part in parts[:3]), *parts[3:]) if parts else text


def _label(axes: Any, text: str, x: float, y: float, position: str, colour: str) -> None:
    up, across = position.split()
    shift = {"left": -5, "right": 5}.get(across, 0), {"top": 5, "bottom": -5}.get(up, 0)
    away = {"left": "right", "right": "left", "top": "bottom", "bottom": "top"}
    anchors = {"ha": away.get(across, "center"), "va": away.get(up, "center")}
    axes.annotate(_words(text), (x, y), shift, textcoords="offset points", color=colour, **anchors)


def _scatter(axes: Any, trace: Any, colour: str, *_: float) -> Any:
    x, y = (np.array(each, float) for each in (trace.x, trace.y))
    marker, mode, handles = trace.marker, trace.mode or "lines", []
    colour = marker.color or marker.line.color or trace.line.color or colour
    if trace.opacity == 0:
        return None
    if "lines" in mode:
        style = {"ls": _DASHES.get(trace.line.dash, "-"), "lw": (trace.line.width or 2) * _POINTS}
        handles += axes.plot(
            x, y, color=colour, alpha=trace.opacity, solid_capstyle="butt", **style
        )
    looks = list(zip(_each(colour, len(x)), _each(marker.symbol, len(x)), strict=True))
    for look in dict.fromkeys(looks if "markers" in mode else ()):
        own = [each == look for each in looks]
        style = {"marker": _MARKERS.get(look[1], "o"), "ms": (marker.size or 6) * _POINTS}
        handles += axes.plot(
            x[own], y[own], ls="", color=look[0], alpha=marker.opacity, zorder=3, **style
        )
    if (errors := trace.error_x).array is not None:
        reach = np.array([errors.arrayminus, errors.array], float)
        axes.errorbar(x, y, xerr=reach, fmt="none", color=errors.color, lw=0.8, capsize=2)
    labels = zip(_each(trace.text, len(x)), x, y, _each(trace.textposition, len(x)), strict=True)
    for label in labels if "text" in mode else ():
        _label(axes, *label, trace.textfont.color or "black")
    return tuple(handles[:2] if "lines" in mode else handles[:1])


def _bar(axes: Any, trace: Any, colour: str, offset: float, width: float) -> Any:
    x, y = (np.array(each, float) for each in (trace.x, trace.y))
    fills = [*map(_colour, _each(trace.marker.color or colour, len(x)))]
    style = {"color": fills, "edgecolor": "white"}
    if trace.orientation != "h":
        return axes.bar(x, y, trace.width or width, trace.base, **style)
    bars = axes.barh(y + offset, x, trace.width or width, trace.base, **style)
    for bar, text in zip(bars, _each(trace.text, len(x)), strict=True):
        start = bar.get_x() + (0 if trace.textposition == "inside" else bar.get_width())
        axes.text(start, bar.get_center()[1], f" {_words(text)}", va="center", size=8)
    return bars


def _box(axes: Any, trace: Any, _: str, offset: float, width: float) -> Any:
    x, y = (np.array(each, float) for each in (trace.x, trace.y))
    rows, line = np.unique(y), {"color": trace.line.color, "lw": 0.8}
    looks = {f"{part}props": line for part in ("box", "whisker", "cap", "median")}
    place = {"positions": rows + offset, "widths": 0.8 * width, "orientation": "horizontal"}
    axes.boxplot(
        [x[y == row] for row in rows], showfliers=False, manage_ticks=False, **place, **looks
    )
    jitter = np.random.default_rng(0).uniform(-0.3, 0.3, len(y)) * width
    return axes.plot(
        x, y + offset + jitter, ".", ms=3, alpha=0.55, color=line["color"], rasterized=True
    )[0]


def _heatmap(axes: Any, trace: Any, *_: object) -> None:
    scale = colors.LinearSegmentedColormap.from_list("", trace.colorscale)
    image = axes.imshow(
        trace.z, scale, vmin=trace.zmin, vmax=trace.zmax, aspect="auto", interpolation="nearest"
    )
    key = axes.figure.colorbar(image, fraction=0.012, pad=0.01)
    key.set_ticks(trace.colorbar.tickvals, labels=trace.colorbar.ticktext)


_TRACES: dict[str, Any] = {"scatter": _scatter, "bar": _bar, "box": _box, "heatmap": _heatmap}
