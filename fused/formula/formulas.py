"""A formula: what one launch computes, for any sizes, as plain data.

Its tensors share a frame of axes. The last `row_axes` of those are the row, along which all of its
reductions, slices and joins run. A formula that has none leaves the choice of the row to each call.
"""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from fused.formula.expressions import Expr, apply, make
from fused.formula.primitives import FLAT

# The width of a row whose real width only the call knows.
ANY_WIDTH = 2
# The C++ name of each type that a kernel can read. It writes the first four.
TYPES = {
    torch.float32: "Float32",
    torch.bfloat16: "BFloat16",
    torch.float16: "Float16",
    torch.bool: "Bool",
    torch.uint8: "UInt8",
    torch.int32: "Int32",
    torch.int64: "Int64",
}


class Port(NamedTuple):
    """An input or an output."""

    type: str  # as in `torch.<type>`
    axes: tuple[int | None, ...]  # the frame's axis that each of its own is; None for a size of 1
    width: int  # along the row: 1, ANY_WIDTH, or in a sliced formula its real width

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.type)  # type: ignore[no-any-return]


class Step(NamedTuple):
    op: str
    args: tuple[int, ...]  # earlier steps
    attr: Any


@dataclass(frozen=True)
class Formula:
    sizes: tuple[int | None, ...]  # of the frame; None where the inputs tell
    row_axes: int
    is_sliced: bool  # If so, its rows have the widths that it was traced with.
    inputs: tuple[Port, ...]
    numbers: int
    steps: tuple[Step, ...]
    outputs: tuple[Port, ...]
    results: tuple[int, ...]  # the step of each output

    @functools.cached_property
    def text(self) -> str:
        parts = [getattr(self, field.name) for field in fields(self)]
        return json.dumps(parts, separators=(",", ":"))

    @classmethod
    def parse(cls, text: str) -> "Formula":
        sizes, rows, sliced, inputs, numbers, steps, outputs, results = _frozen(json.loads(text))
        inputs, outputs = (tuple(Port(*each) for each in ports) for ports in (inputs, outputs))
        steps = tuple(Step(*each) for each in steps)
        return cls(sizes, rows, sliced, inputs, numbers, steps, outputs, results)

    @functools.cached_property
    def varies_with(self) -> tuple[frozenset[int], ...]:
        """For each output, the inputs to which its gradient flows."""
        found: list[frozenset[int]] = []
        for op, args, attr in self.steps:
            is_varied = op == "input" and self.inputs[attr].dtype.is_floating_point
            operands = () if op in FLAT else args[1:] if op in ("where", "through") else args
            found.append(frozenset([attr] * is_varied).union(*(found[k] for k in operands)))
        return tuple(found[step] for step in self.results)

    def expressions(self, inputs: Sequence[Expr]) -> list[Expr]:
        """Its outputs along one row."""
        made: list[Expr] = []
        for op, args, attr in self.steps:
            operands = [made[k] for k in args]
            made.append(inputs[attr] if op == "input" else _expression(op, operands, attr))
        return [made[step] for step in self.results]


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _expression(op: str, operands: list[Expr], attr: Any) -> Expr:
    if op in ("number", "literal"):
        return make(op, attr=attr)
    if op in ("sum", "max", "first_max"):
        return fold(op, operands[0], attr)
    if op == "mean":
        width, correction = attr
        count = make("count", attr=width)
        count = apply("maximum", count - correction, 0) if correction else count
        return fold("sum", operands[0], width) / count
    if op == "slice":
        return part_of(operands[0], Window(*attr[0]), attr[1])
    if op == "concatenate":
        starts = accumulate(attr, initial=0)
        return join(
            operands, [Window(s, n, 1) for s, n in zip(starts, attr, strict=False)], sum(attr)
        )
    if op == "interleave":
        ways = len(operands)
        return join(operands, [Window(k, attr, ways) for k in range(ways)], attr * ways)
    return apply(op, *operands)


class Window(NamedTuple):
    """Some columns of a row."""

    start: int
    count: int  # type: ignore[assignment]
    step: int


def row_shape(width: int) -> tuple[int, ...]:
    return (width,) if width > 1 else ()


def width_of(expr: Expr) -> int:
    return int(expr.shape[0]) if expr.shape else 1


def fold(op: str, row: Expr, width: int) -> Expr:
    return make(op, [row], width)


def part_of(row: Expr, window: Window, width: int) -> Expr:
    return make("slice", [row], (window, width), row_shape(window.count))


def join(parts: Sequence[Expr], windows: Sequence[Window], width: int) -> Expr:
    """A row that is 0 outside the windows."""
    return make("join", parts, tuple(windows), row_shape(width))
