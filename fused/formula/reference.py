"""A formula in plain torch: the op's fallback, its second derivatives and its ONNX lowering."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused.formula.formulas import Formula
from fused.formula.primitives import PRIMITIVES
from fused.formula.walk import frame_sizes, shape_of


def evaluate(formula: Formula, inputs: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
    sizes, device = frame_sizes(formula, inputs), inputs[0].device
    dtype = torch.float64 if any(x.dtype == torch.float64 for x in inputs) else torch.float32
    values: list[Tensor] = []
    with torch.autocast(device.type if device.type != "meta" else "cpu", enabled=False):
        for op, args, attr in formula.steps:
            if op == "input":
                own = dict(zip(formula.inputs[attr].axes, inputs[attr].shape, strict=True))
                value = inputs[attr].reshape([own.get(axis, 1) for axis in range(len(sizes))])
            elif op in ("number", "literal"):
                given = numbers[attr] if op == "number" else attr
                value = torch.full((), given, dtype=torch.float64, device=device)
            elif op in PRIMITIVES:
                value = PRIMITIVES[op].reference(*(values[k] for k in args))
            else:
                value = _along_row(formula, sizes, op, [values[k] for k in args], attr)
            values.append(value.to(dtype))
    results = []
    for port, step in zip(formula.outputs, formula.results, strict=True):
        shape = shape_of(formula, port, sizes)
        own = dict(zip(port.axes, shape, strict=True))
        result = values[step].expand([own.get(axis, 1) for axis in range(len(sizes))])
        is_widened = dtype == torch.float64 and port.dtype.is_floating_point
        results.append(result.reshape(shape).to(dtype if is_widened else port.dtype, copy=True))
    return results


def _along_row(
    formula: Formula, sizes: Sequence[Any], op: str, operands: list[Tensor], attr: Any
) -> Tensor:
    outer = len(sizes) - formula.row_axes

    def whole(x: Tensor, width: int) -> Tensor:
        return x.expand([*sizes[:outer], width] if formula.is_sliced else sizes)

    if op == "concatenate":
        return torch.cat(list(map(whole, operands, attr)), -1)
    if op == "interleave":
        return torch.stack([whole(x, attr) for x in operands], -1).flatten(-2)
    if op == "slice":
        (start, count, step), width = attr
        return whole(operands[0], width)[..., start : start + count * step : step]
    width, correction = attr if op == "mean" else (attr, 0)
    rows = whole(operands[0], width).flatten(outer)
    if op == "max":
        result = rows.amax(-1)
    elif op == "first_max":
        result = rows.max(-1).values
    elif op == "sum":
        result = rows.sum(-1)
    else:
        result = rows.sum(-1) / torch.sym_max(rows.shape[-1] - correction, 0)
    return result.reshape([*sizes[:outer], *[1] * formula.row_axes])
