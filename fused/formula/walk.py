"""Lays one call of a formula out as rows, from its tensors' shapes and strides.

Sizes may be symbols, torch's or the runtime's, so they are compared no more than they must be.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fused.formula.formulas import Formula, Port
from fused.formula.generated import GeneratedKernel
from fused.formula.variants import Access, Variant, generate, ports_of
from fused.launch.layout import Axis, Operand, Output, dense_strides, memory_order, merge_axes
from fused.launch.plan import Fields

# Fewer outer axes are padded to this, so that most layouts share a build.
_LEAST_AXES = 3
_STACK_FLOATS = 16384  # kStackFloats in csrc/formula/cpu.h


def _row(formula: Formula) -> range:
    return range(len(formula.sizes) - formula.row_axes, len(formula.sizes))


def frame_sizes(formula: Formula, inputs: Sequence[Tensor | Operand]) -> list[Any]:
    sizes: list[Any] = list(formula.sizes)
    for port, x in zip(formula.inputs, inputs, strict=True):
        for axis, size in zip(port.axes, x.shape, strict=True):
            if axis is not None and sizes[axis] is None:
                sizes[axis] = size
    return sizes


def shape_of(formula: Formula, port: Port, sizes: Sequence[Any]) -> list[Any]:
    row = len(sizes) - 1 if formula.is_sliced else None
    return [1 if k is None else port.width if k == row else sizes[k] for k in port.axes]


def frame_order(formula: Formula, inputs: Sequence[Tensor | Operand]) -> list[int]:
    """From outermost to innermost: as in the first input that has every axis, but the row last."""
    free = range(_row(formula).start)
    for port, x in zip(formula.inputs, inputs, strict=True):
        if set(port.axes).issuperset(free):
            axes = (port.axes[own] for own in memory_order(x))
            return [*(axis for axis in axes if axis in free), *_row(formula)]  # type: ignore[list-item]
    return list(range(len(formula.sizes)))


def _own_order(port: Port, order: Sequence[int]) -> list[int]:
    """An axis of size 1 keeps its place."""
    moved = iter(port.axes.index(axis) for axis in order if axis in port.axes)
    return [own if axis is None else next(moved) for own, axis in enumerate(port.axes)]


def outputs_of(formula: Formula, ports: Sequence[Port], inputs: Sequence[Tensor]) -> list[Output]:
    sizes, order = frame_sizes(formula, inputs), frame_order(formula, inputs)
    return [Output(shape_of(formula, p, sizes), p.dtype, _own_order(p, order)) for p in ports]


@dataclass(frozen=True)
class Walk:
    variant: Variant
    operands: Sequence[Operand]
    outer: Sequence[Axis]
    width: Any

    @property
    def kernel(self) -> GeneratedKernel:
        return generate(self.variant).kernel

    def fields(self, numbers: Sequence[float]) -> Fields:
        """As Args in csrc/formula/call.h has them."""
        strides = [axis.strides[k] for k in range(len(self.operands)) for axis in self.outer]
        generated = generate(self.variant)
        # It is asked here, so that the runtime plans again where a workspace becomes necessary.
        is_wide = generated.kept > 0 and bool(self.width > _STACK_FLOATS // generated.kept - 16)
        sizes = [*(axis.size for axis in self.outer), self.width, *generated.spans, is_wide]
        return {str(k): word for k, word in enumerate([*self.operands, *strides, *sizes, *numbers])}


def walk(
    formula: Formula,
    operands: Sequence[Operand],
    given: tuple[int, ...] = (),
    wanted: tuple[int, ...] = (),
) -> Walk:
    """`operands` are in a variant's order. One whose rows are not contiguous is copied."""
    ports, first_written = ports_of(formula, given, wanted), len(given) + len(formula.inputs)
    inputs = operands[len(given) : first_written]
    sizes, order = frame_sizes(formula, inputs), frame_order(formula, inputs)
    operands = [
        operand
        if _has_plain_rows(formula, port, operand, order, sizes)
        else _dense(port, operand, order)
        for port, operand in zip(ports, operands, strict=True)
    ]
    assert not any(written.copied for written in operands[first_written:])
    strides = [_strides(port, x) for port, x in zip(ports, operands, strict=True)]
    free = order[: len(order) - formula.row_axes]
    outer = merge_axes([sizes[a] for a in free], [[s.get(a, 0) for a in free] for s in strides])
    if formula.row_axes:
        width = max(p.width for p in ports) if formula.is_sliced else math.prod(sizes[len(free) :])
        is_wide = [
            p.width > 1 and not _repeats(formula, s) for p, s in zip(ports, strides, strict=True)
        ]
    else:
        inner = outer.pop() if outer else Axis(1, (1,) * len(ports))
        width, is_wide = inner.size, [bool(stride != 0) for stride in inner.strides]

    accesses = [Access.ALONG if wide else Access.ONCE for wide in is_wide]
    for k in range(first_written, len(ports)):
        if formula.row_axes and ports[k].width > 1:
            accesses[k] = Access.ALONG  # even if this call's row has one column
        if wanted and accesses[k] is Access.ALONG and _is_summed(formula, ports[k], outer, k):
            accesses[k] = Access.SUMMED
    if Access.SUMMED in accesses:
        # Rows that add into the same sums then follow each other.
        summed = accesses.index(Access.SUMMED)
        outer.sort(key=lambda axis: bool(axis.strides[summed] == 0))
    outer = [Axis(1, (0,) * len(ports))] * (_LEAST_AXES - len(outer)) + outer
    variant = Variant(formula, len(outer), tuple(accesses), given, wanted)
    return Walk(variant, operands, outer, width)


def _strides(port: Port, operand: Operand) -> dict[int, Any]:
    steps = zip(port.axes, operand.strides_in(operand.shape), strict=True)
    return {axis: stride for axis, stride in steps if axis is not None}


def _repeats(formula: Formula, strides: Mapping[int, Any]) -> bool:
    return all(strides[axis] == 0 for axis in _row(formula))


def _has_plain_rows(
    formula: Formula, port: Port, operand: Operand, order: Sequence[int], sizes: Sequence[Any]
) -> bool:
    strides = _strides(port, operand)
    if formula.is_sliced:
        return bool(strides.get(order[-1], 0) <= 1)
    row = list(_row(formula)) or [axis for axis in order if sizes[axis] > 1][-1:]
    merged = merge_axes([sizes[axis] for axis in row], [[strides.get(axis, 0) for axis in row]])
    return not merged or (len(merged) == 1 and bool(merged[0].strides[0] <= 1))


def _dense(port: Port, operand: Operand, order: Sequence[int]) -> Operand:
    return operand.laid_out_as(operand.shape, dense_strides(operand.shape, _own_order(port, order)))


def _is_summed(formula: Formula, port: Port, outer: Sequence[Axis], tensor: int) -> bool:
    # A weight counts even beside a single row, so that a batch of one needs no build of its own.
    is_weight = len(port.axes) == 1 < len(formula.outputs[0].axes) and not outer
    return is_weight or any(axis.strides[tensor] == 0 for axis in outer)
