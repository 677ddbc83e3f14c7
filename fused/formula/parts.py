"""Turns traced expressions into formulas. Nearly always there is one.

Results of different shapes, such as rotated queries and keys, each get their own. A reduction that
runs along other axes than the rest, as in `.sum(-1).mean()`, is computed by an earlier one. So is
costly work that every row would repeat, such as a weight's `softplus`.
"""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fused.formula.errors import RefusedError, UnservedError
from fused.formula.expressions import Expr, Shape, in_order, memoised
from fused.formula.formulas import ANY_WIDTH, Formula, Port, Step
from fused.formula.primitives import cost_of

MOST_STEPS, MOST_TENSORS = 600, 48
# In instructions for each element, which is about one exponential.
_WORTH_A_LAUNCH = 16
FOLDS = ("sum", "mean", "max", "first_max")
_SLICING = ("slice", "concatenate", "interleave")
# For each axis of a value, the frame's axis that it is, or None if its size is 1.
Axes = tuple[int | None, ...]


class Result(NamedTuple):
    expr: Expr
    dtype: torch.dtype


@dataclass(frozen=True)
class Part:
    formula: Formula
    inputs: tuple[Result, ...]  # each a traced input, or the result of an earlier part
    numbers: tuple[float, ...]
    results: tuple[Result, ...]


class _Frame(NamedTuple):
    outer: Shape
    row: Shape  # If it is sliced, its one size means nothing.
    is_sliced: bool = False

    @property
    def row_axes(self) -> range:
        return range(len(self.outer), len(self.outer) + len(self.row))


class _PartlyBroadcastError(Exception):
    """An input has some axes of the row, but not all."""


def parts_of(results: Sequence[Result]) -> list[Part]:
    """In running order."""
    if len(in_order(result.expr for result in results)) > MOST_STEPS:
        raise RefusedError(f"it has over {MOST_STEPS} operations")
    parts: list[Part] = []
    _add_parts(results, parts)
    return parts


def _add_parts(results: Sequence[Result], parts: list[Part]) -> None:
    done = {result for part in parts for result in part.results}
    groups: dict[_Frame, list[Result]] = {}
    for result in dict.fromkeys(results):
        if result not in done:
            groups.setdefault(_frame_of(result.expr), []).append(result)
    # One that is elementwise joins a frame of its own shape, as a norm's residual sum does.
    for plain in [frame for frame in groups if not frame.row]:
        if home := next((f for f in groups if f.row and _has_room_for(f, plain.outer)), None):
            groups[home] = sorted(groups[home] + groups.pop(plain), key=results.index)
    for frame, members in groups.items():
        for part in _built(frame, members):
            _add_parts([given for given in part.inputs if given.expr.op != "input"], parts)
            parts.append(part)


def _has_room_for(frame: _Frame, shape: Shape) -> bool:
    return (shape[:-1] == frame.outer) if frame.is_sliced else shape == frame.outer + frame.row


def _built(frame: _Frame, results: Sequence[Result]) -> Iterator[Part]:
    try:
        yield _Builder(frame).part(results)
    except _PartlyBroadcastError:
        # As a group norm's weight is. Its statistics then come first, in a launch of their own.
        for result in results:
            if result.expr.op in FOLDS:
                yield _Builder(frame, ready=result.expr.args).part([result])
            else:
                yield _Builder(_Frame(_without_ones(result.expr.shape), ())).part([result])


def _without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _numbered(shape: Shape, first: int = 0) -> Axes:
    numbers = iter(range(first, first + len(shape)))
    return tuple(None if size == 1 else next(numbers) for size in shape)


def _operand_axes(expr: Expr, axes: Axes) -> Iterator[tuple[Expr, Axes]]:
    """For any op but those along the row."""
    for operand in expr.args:
        if expr.op == "view":
            kept = (axis for axis in axes if axis is not None)
            yield operand, tuple(None if size == 1 else next(kept) for size in operand.shape)
        else:
            own = zip(axes[len(axes) - len(operand.shape) :], operand.shape, strict=True)
            yield operand, tuple(None if size == 1 else axis for axis, size in own)


def _frame_of(root: Expr) -> _Frame:
    """The row is that of the op nearest to the result which can have one in its frame."""
    shape = _without_ones(root.shape)
    if 0 in shape:
        raise UnservedError
    has_slices = any(expr.op in _SLICING for expr in in_order([root]))
    pending = [(root, _numbered(root.shape))]
    for expr, axes in pending:
        outer = [axis for axis in axes if axis is not None]
        if expr.op in FOLDS:
            row, left = _without_ones(expr.args[0].shape[-expr.attr[0] :]), shape[len(outer) :]
            if outer != list(range(len(outer))):
                continue
            if has_slices and len(row) == 1 and len(left) <= 1:
                return _Frame(shape[: len(outer)], (1,), True)
            if left in ((), row):
                return _Frame(shape[: len(outer)], row)
        elif expr.op in _SLICING:
            last = len(shape) - 1
            if axes[-1] in (last, None):
                is_narrow = axes[-1] is None and last in axes
                return _Frame(shape if is_narrow else shape[:-1], (1,), True)
        else:
            pending += [each for each in _operand_axes(expr, axes) if each not in pending]
    return _Frame(shape, ())


class _Builder:
    """`ready` are to be taken from earlier parts."""

    def __init__(self, frame: _Frame, ready: Sequence[Expr] = ()) -> None:
        self._frame, self._ready = frame, ready
        self._steps: list[Step] = []
        self._inputs: list[tuple[Result, Port]] = []
        self._numbers: list[float] = []
        self._step_of = memoised(self._place)

    def part(self, results: Sequence[Result]) -> Part:
        frame, shapes = self._frame, [result.expr.shape for result in results]
        steps = [self._step_of(r.expr, _numbered(r.expr.shape)) for r in results]
        outputs = [self._port(r, _numbered(s)) for r, s in zip(results, shapes, strict=True)]
        if not self._inputs:
            raise RefusedError("a result depends on no tensor")
        if len(self._inputs) + len(outputs) > MOST_TENSORS:
            raise RefusedError(f"it has over {MOST_TENSORS} inputs and outputs")
        inputs, ports = zip(*self._inputs, strict=True)
        told = {axis for port in ports for axis in port.axes}
        sizes = (None if k in told else int(n) for k, n in enumerate(frame.outer + frame.row))
        formula = Formula(
            sizes=tuple(sizes),
            row_axes=len(frame.row),
            is_sliced=frame.is_sliced,
            inputs=ports,
            numbers=len(self._numbers),
            steps=tuple(self._steps),
            outputs=tuple(outputs),
            results=tuple(steps),
        )
        return Part(formula, inputs, tuple(self._numbers), tuple(results))

    def _port(self, value: Result, axes: Axes) -> Port:
        along = [own for own, axis in enumerate(axes) if axis in self._frame.row_axes]
        if 0 < len(along) < len(self._frame.row):
            raise _PartlyBroadcastError
        width = self._width(value.expr.shape[along[0]]) if along else 1
        return Port(str(value.dtype).removeprefix("torch."), axes, width)

    def _width(self, size: Any) -> int:
        return int(size) if self._frame.is_sliced else ANY_WIDTH

    def _add(self, op: str, args: Sequence[int] = (), attr: Any = None) -> int:
        self._steps.append(Step(op, tuple(args), attr))
        return len(self._steps) - 1

    def _place(self, expr: Expr, axes: Axes) -> Generator[tuple[Expr, Axes], int, int]:
        if 0 in expr.shape:
            raise UnservedError
        operands = self._operands(expr, axes)
        if operands is None:
            source = Result(expr, expr.attr[1] if expr.op == "input" else torch.float32)
            self._inputs.append((source, self._port(source, axes)))
            return self._add("input", attr=len(self._inputs) - 1)
        if expr.op == "number":
            self._numbers.append(expr.attr[1])
            return self._add("number", attr=len(self._numbers) - 1)
        args = []
        for operand in operands:
            args.append((yield operand))
        return (
            args[0] if expr.op in ("view", "expand") else self._add(expr.op, args, self._attr(expr))
        )

    def _operands(self, expr: Expr, axes: Axes) -> list[tuple[Expr, Axes]] | None:
        """None if this part cannot compute it."""
        frame, row = self._frame, len(self._frame.outer)
        if expr.op == "input" or expr in self._ready or self._is_repeated(expr, axes):
            return None
        if expr.op in FOLDS:
            x, reduced = expr.args[0], expr.attr[0]
            along = _without_ones(x.shape[-reduced:])
            fits = len(along) == 1 if frame.is_sliced else along == frame.row
            # One that is the same for many rows is not computed for each of them.
            if not fits or [axis for axis in axes if axis is not None] != list(range(row)):
                return None
            return [(x, axes[:-reduced] + _numbered(x.shape[-reduced:], row))]
        if expr.op in _SLICING:
            if not frame.is_sliced or axes[-1] not in (row, None) or row in axes[:-1]:
                return None
            return [(x, axes[:-1] + _numbered(x.shape[-1:], row)) for x in expr.args]
        return list(_operand_axes(expr, axes))

    def _is_repeated(self, expr: Expr, axes: Axes) -> bool:
        """What is constant along the last axis is computed once a row, which costs little."""
        rank = len(self._frame.outer + self._frame.row)
        if rank - 1 not in axes or set(range(rank)).issubset(axes):
            return False
        needed = in_order([expr])
        wide = [each for each in needed if _without_ones(each.shape)]
        return any(each.op == "input" for each in needed) and cost_of(wide) >= _WORTH_A_LAUNCH

    def _attr(self, expr: Expr) -> Any:
        if expr.op in FOLDS:
            width = self._width(_without_ones(expr.args[0].shape)[-1])
            return (width, expr.attr[1]) if expr.op == "mean" else width
        if expr.op not in _SLICING:
            return expr.attr
        widths = tuple(int(x.shape[-1]) for x in expr.args)
        return {"slice": (expr.attr, widths[0]), "interleave": widths[0]}.get(expr.op, widths)
