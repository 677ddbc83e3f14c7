"""A block's graph before and after fusion, as SVG: an op a row, in running order."""

import html
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch.fx import Node

from fused.graph.explain_report.sketch import Step

_MAX_ROWS = 80
# A longer run of ops that no rule touched is drawn as its two ends.
_MAX_UNTOUCHED = 5
_ROW, _BOX, _WIDTH, _GUTTER, _TOP = 30, 20, 310, 70, 52
_FILLS = ("#cfe3f7", "#fde0b8", "#cdebd3", "#e6d5f2", "#f9d0d0", "#d2efee")
# An image follows the colour scheme of the page that shows it. Hues are kept.
_DARK = (
    "@media (prefers-color-scheme: dark) "
    "{ .fused-picture { filter: invert(0.93) hue-rotate(180deg) } }"
)


@dataclass(frozen=True)
class Picture:
    """Shows itself in a notebook. `svg` is a complete file."""

    svg: str

    def _repr_svg_(self) -> str:
        return self.svg

    def __repr__(self) -> str:
        return "<Picture: display it in a notebook, or write its .svg to a file>"


@dataclass(frozen=True)
class _Row:
    steps: Sequence[Step]
    fusion: int | None = None


def draw(
    title: str, before: Sequence[Step], after: Sequence[Step], members: Mapping[Node, int]
) -> Picture:
    """Ops that became one fused op share its colour. Parameters are left out."""
    columns = {"before": before, "after": after}
    rows = {name: _rows(steps, members) for name, steps in columns.items()}
    width = 2 * (_GUTTER + _WIDTH) + 20
    height = _TOP + _ROW * max(map(len, rows.values())) + 6
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="monospace" font-size="12" role="img">',
        f"<title>{html.escape(title)}, before and after fusion</title>",
        f'<style>{_DARK}</style><g class="fused-picture">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        _text(_GUTTER, 18, title[-90:], 'font-weight="bold"'),
    ]
    for index, (name, steps) in enumerate(columns.items()):
        left = _GUTTER + index * (_GUTTER + _WIDTH)
        parts.append(_text(left, 40, f"{name}: {len(steps)} ops"))
        parts += _edges(rows[name], left)
        parts += (_box(row, left, _TOP + _ROW * place) for place, row in enumerate(rows[name]))
    return Picture("".join(parts) + "</g></svg>")


def _rows(steps: Sequence[Step], members: Mapping[Node, int]) -> list[_Row]:
    rows: list[_Row] = []
    for fusion, group in itertools.groupby(steps, lambda step: members.get(step.node)):
        run = list(group)
        if fusion is None and len(run) > _MAX_UNTOUCHED:
            rows += [_Row(run[:1]), _Row(run[1:-1]), _Row(run[-1:])]
        else:
            rows += (_Row([step], fusion) for step in run)
    if len(rows) > _MAX_ROWS:
        rows[_MAX_ROWS:] = [_Row([step for row in rows[_MAX_ROWS:] for step in row.steps])]
    return rows


def _edges(rows: list[_Row], left: int) -> Iterator[str]:
    places = {step.node: place for place, row in enumerate(rows) for step in row.steps}
    for end, row in enumerate(rows):
        starts = {places[source] for s in row.steps for source in s.inputs if source in places}
        for start in sorted(starts - {end}):
            top, bottom = _TOP + _ROW * start, _TOP + _ROW * end
            if end == start + 1:
                path = f"M{left + 24} {top + _BOX}V{bottom}"
            else:
                bulge = left - min(10 + 7 * (end - start), _GUTTER + 10)
                top, bottom = top + _BOX // 2 + 3, bottom + _BOX // 2 - 3
                path = f"M{left} {top}C{bulge} {top} {bulge} {bottom} {left} {bottom}"
            yield f'<path d="{path}" fill="none" stroke="#667"/>'


def _box(row: _Row, left: int, top: int) -> str:
    fill = "#f4f4f4" if row.fusion is None else _FILLS[row.fusion % len(_FILLS)]
    step, is_run = row.steps[0], len(row.steps) > 1
    label = f"{len(row.steps)} more ops" if is_run else step.op[:42]
    shape = step.shape if not is_run and len(label) + len(step.shape) < 41 else ""
    dashes = ' stroke-dasharray="3"' if is_run else ""
    return (
        f"<g><title>{html.escape(step.path)}</title>"
        f'<rect x="{left}" y="{top}" width="{_WIDTH}" height="{_BOX}" rx="4" fill="{fill}" '
        f'stroke="#99a"{dashes}/>{_text(left + 6, top + 14, label)}'
        + _text(left + _WIDTH - 6, top + 14, shape, 'text-anchor="end" fill="#556"')
        + "</g>"
    )


def _text(x: int, y: int, text: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" {style}>{html.escape(text)}</text>'
