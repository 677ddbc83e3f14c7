"""Removes slices and joins, by pushing each window of a row down to the tensors that it reads.

A window that straddles two parts of a join is split, so a row becomes a few pieces, each of which
is a plain elementwise expression over reads at fixed offsets.
"""

import math
from collections.abc import Generator, Sequence
from typing import Any

from fused.formula.errors import RefusedError
from fused.formula.expressions import Expr, make, memoised
from fused.formula.formulas import Window, row_shape, width_of

MOST_PIECES = 64
# What a join has outside its windows. Unlike a user's 0, it is dropped from a sum.
NOTHING = make("nothing", attr=0.0)
_ONLY = Window(0, 1, 1)


class _SplitError(Exception):
    """The window that is being resolved must be taken apart: at an index, or else by residues."""

    def __init__(self, index: int = 0, ways: int = 0) -> None:
        self.index, self.ways = index, ways

    def of(self, window: Window) -> list[Window]:
        start, count, step = window
        if self.ways:
            firsts = range(min(self.ways, count))
            return [
                _window(start + k * step, len(range(k, count, self.ways)), step * self.ways)
                for k in firsts
            ]
        rest = _window(start + self.index * step, count - self.index, step)
        return [_window(start, self.index, step), rest]


def _window(start: int, count: int, step: int) -> Window:
    return Window(start, count, step if count > 1 else 1)


def _within(window: Window, part: Window) -> Window | None:
    """The window in the part's own columns, or None if they have none in common."""
    last = part.start + (part.count - 1) * part.step
    # The window's indices that lie between the part's ends.
    low = max(0, -((window.start - part.start) // window.step))
    high = min(window.count, (last - window.start) // window.step + 1)
    if low >= high or (window.start - part.start) % math.gcd(window.step, part.step):
        return None
    if window.count > 1 and window.step % part.step:
        raise _SplitError(ways=part.step // math.gcd(window.step, part.step))
    if (window.start - part.start) % part.step:
        return None
    if (low, high) != (0, window.count):
        raise _SplitError(index=low or high)
    return _window((window.start - part.start) // part.step, window.count, window.step // part.step)


class Columns:
    """`repeated` are the tensors whose one value stands for a whole row."""

    def __init__(self, repeated: Sequence[int]) -> None:
        self._repeated = repeated
        self._resolve = memoised(self._at)

    def pieces(self, row: Expr, width: int) -> list[tuple[Window, Expr]]:
        pending, found = [_window(0, width, 1)], []
        while pending:
            window = pending.pop()
            try:
                found.append((window, self._resolve(row, window if row.shape else _ONLY)))
            except _SplitError as split:
                pending += split.of(window)[::-1]
            if len(pending) + len(found) > MOST_PIECES:
                raise RefusedError(f"its slices and joins cut a row into over {MOST_PIECES} pieces")
        return found

    def _at(self, expr: Expr, window: Window) -> Generator[tuple[Any, ...], Expr, Expr]:
        def of(operand: Expr, columns: Window) -> tuple[Expr, Window]:
            return operand, columns if width_of(operand) > 1 else _ONLY

        if expr.op == "input" and (window.count == 1 or expr.attr in self._repeated):
            return make(
                "once", attr=(expr.attr, 0 if expr.attr in self._repeated else window.start)
            )
        if expr.op == "input":
            return make("read", attr=(expr.attr, window), shape=(window.count,))
        if expr.op == "position":
            return make("position", attr=window, shape=row_shape(window.count))
        if expr.op in ("sum", "max", "first_max"):
            windows, terms = zip(*self.pieces(expr.args[0], expr.attr), strict=True)
            counts = [each.count for each in windows]
            return _folded("sum" if expr.op == "sum" else "max", terms, counts)
        if expr.op == "slice":
            start, _, step = expr.attr[0]
            inner = _window(start + window.start * step, window.count, window.step * step)
            return (yield of(expr.args[0], inner))
        if expr.op == "join":
            for part, place in zip(expr.args, expr.attr, strict=True):
                if (inside := _within(window, place)) is not None:
                    return (yield of(part, inside))
            return NOTHING
        if expr.op in ("detach", "through"):
            return (yield of(expr.args[0], window))
        operands = []
        for operand in expr.args:
            operands.append((yield of(operand, window)))
        if expr.op == "add" and operands[1] is NOTHING:
            return operands[0]
        if expr.op == "add" and operands[0] is NOTHING:
            return operands[1]
        return make(expr.op, operands, expr.attr, max((x.shape for x in operands), default=()))


def _folded(op: str, terms: Sequence[Expr], counts: Sequence[int]) -> Expr:
    total = None
    for term, count in zip(terms, counts, strict=True):
        part = make(op, [term], count) if count > 1 else term
        total = part if total is None else make("add" if op == "sum" else "maximum", [total, part])
    assert total is not None
    return total
