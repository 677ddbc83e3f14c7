"""A differential flame graph, as HTML that needs no script, no style sheet and no network."""

from collections import defaultdict

from fused.perf.comparison.profile_model import Breakdown, Frame
from fused.text.escape import escape_html
from fused.text.units import format_difference, format_value

# The tables' orange and blue. They are translucent, so the page's own text colour suits them.
_WORSE, _BETTER, _SAME = "213,94,0", "31,131,201", "128,128,128"
_BAR = (
    "box-sizing:border-box;height:20px;line-height:20px;margin:0 1px 1px 0;text-indent:4px;"
    "overflow:hidden;white-space:nowrap;text-overflow:ellipsis;border-radius:2px"
)


def flame_graph(breakdown: Breakdown, unit: str) -> str:
    """Callers are above their callees. A width is the mean of the two sides, so both show."""
    frames = breakdown.frames
    if not frames:
        return ""
    children: dict[int, list[int]] = defaultdict(list)
    for index, frame in enumerate(frames):
        if frame.parent < index:
            children[frame.parent].append(index)
    largest = max(abs(frame.own_change) for frame in frames)

    def below(parent: int, width: float) -> str:
        columns = [
            f'<div style="flex:none;min-width:0;width:{100 * _width(frames[i]) / width:.2f}%">'
            f"{_bar(frames[i], largest, unit, breakdown.by)}{below(i, _width(frames[i]))}</div>"
            for i in children[parent]
            if _width(frames[i]) > 0
        ]
        return f'<div style="display:flex">{"".join(columns)}</div>' if columns else ""

    more, less = ("slower", "faster") if unit == "seconds" else ("more", "less")
    key = (
        f"{_swatch(_WORSE, 0.8)} {more} itself {_swatch(_BETTER, 0.8)} {less} itself "
        f"{_swatch(_WORSE, 0.18)}{_swatch(_BETTER, 0.18)} through what is below it. "
        "A width is the mean of both sides; point at a bar for its figures."
    )
    graph = below(-1, sum(_width(frames[i]) for i in children[-1]))
    return (
        f'<div class="fused-flame" style="font-size:12px;margin:.6em 0">{graph}'
        f'<div style="opacity:.75;margin-top:.4em">{key}</div></div>'
    )


def _width(frame: Frame) -> float:
    return frame.base + frame.head


def _bar(frame: Frame, largest: float, unit: str, by: str) -> str:
    colour, strength, label = _SAME, 0.14, _short(frame.function, by)
    if change := frame.own_change or frame.total_change:
        colour = _WORSE if change > 0 else _BETTER
        strength = 0.3 + 0.5 * abs(change) / largest if frame.own_change else 0.18
    if frame.own_change:
        label += f" {format_difference(frame.own_change, unit)}"
    sides = " → ".join(format_value(each, unit) for each in (frame.base, frame.head))
    title = escape_html(f"{frame.function}: {sides}")
    style = f"{_BAR};background:rgba({colour},{strength:.2f})"
    return f'<div title="{title}" style="{style}">{escape_html(label)}</div>'


def _short(name: str, by: str) -> str:
    """A method keeps its class, and a comprehension its function."""
    *outer, own = name.split(".")
    if not outer:
        return own
    keeps = own == "*" if by == "module" else outer[-1][:1].isupper() or own.startswith("<")
    return f"{outer[-1]}.{own}" if keeps else own


def _swatch(colour: str, strength: float) -> str:
    return f'<span style="background:rgba({colour},{strength});padding:0 .6em">&nbsp;</span>'
