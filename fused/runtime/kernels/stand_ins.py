"""Launches that stand in for torch's simplest ops, so that the native loop need not stop for them.

Each function takes the result that torch gave and the op's arguments. It returns a launch that
writes the same values in the same layout, or None if there is none.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fused.launch.kernel import Kernel
from fused.launch.layout import Axis, Operand, dense_strides, merge_axes, span
from fused.launch.plan import Fields, LaunchPlan
from fused.runtime.kernels.activations import ACTIVATIONS

aten = torch.ops.aten

# In the order of Operation in csrc/strided/args.h.
OPERATIONS = (
    *("copy1", "copy2", "copy4", "copy8", "add", "sub", "mul", "div", "clamp", "and", "or"),
    *("int64_to_bool", "int64_to_float", "bfloat16_to_float", "float16_to_float"),
    *("float_to_bfloat16", "float_to_float16", "choose", *ACTIVATIONS),
)
_CASTS = {
    (torch.int64, torch.bool): "int64_to_bool",
    (torch.int64, torch.float32): "int64_to_float",
    (torch.bfloat16, torch.float32): "bfloat16_to_float",
    (torch.float16, torch.float32): "float16_to_float",
    (torch.float32, torch.bfloat16): "float_to_bfloat16",
    (torch.float32, torch.float16): "float_to_float16",
}
_AXES = 4
# Starting a row costs more than one so short, such as a pixel's colours, takes to compute.
_SHORT_ROW = 4
# Up to this many multiplications, plain loops finish before a library would have started.
_TINY_PRODUCT = 1 << 13


@dataclass(frozen=True)
class PreparedLaunch:
    """A launch, with the tensors that its operands' slots stand for: inputs, then outputs."""

    plan: LaunchPlan
    slots: Sequence[Tensor]


def prepared(
    family: str, tensors: Sequence[Tensor], fields: Callable[..., Fields], in_place: bool = False
) -> PreparedLaunch:
    operands = [Operand(i, tuple(t.shape), t.stride(), t.dtype) for i, t in enumerate(tensors)]
    kernel = Kernel(family, "forward", torch.float32)
    return PreparedLaunch(
        LaunchPlan.of(kernel, fields(*operands), len(tensors) - 1, in_place, False), tensors
    )


def strides_in(tensor: Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    return Operand(0, tuple(tensor.shape), tensor.stride(), tensor.dtype).strides_in(shape)


def _strided(
    operation: str, out: Tensor, x: Tensor, y: Tensor, **extra: float
) -> PreparedLaunch | None:
    order = sorted(range(out.dim()), key=lambda axis: -out.stride()[axis])
    expanded = [strides_in(t, out.shape) for t in (x, y, out)]
    strides = [[each[axis] for axis in order] for each in expanded]
    axes = merge_axes([out.shape[axis] for axis in order], strides) or [Axis(1, (1, 1, 1))]
    if len(axes) > _AXES or (operation in ACTIVATIONS and axes[-1].strides != (1, 1, 1)):
        return None
    if (
        operation not in ACTIVATIONS
        and len(axes) > 1
        and isinstance(axes[-1].size, int)  # Asking a symbol would split the shapes that it serves.
        and axes[-1].size <= _SHORT_ROW < axes[-2].size
    ):
        axes[-2:] = axes[-1], axes[-2]
    fields: dict[str, float] = {"operation": OPERATIONS.index(operation), **extra}
    for i, axis in enumerate([Axis(1, (0, 0, 0))] * (_AXES - len(axes)) + axes):
        names = (f"size{i}", f"x{i}", f"y{i}", f"out{i}")
        fields |= zip(names, (axis.size, *axis.strides), strict=True)
    return prepared("strided", (x, y, out), lambda x, y, out: dict(fields, x=x, y=y, out=out), True)


def copy(out: Tensor, x: Tensor) -> PreparedLaunch | None:
    same = f"copy{x.itemsize}" if x.dtype == out.dtype else None
    operation = _CASTS.get((x.dtype, out.dtype), same)
    return _strided(operation, out, x, x) if operation in OPERATIONS else None


def _scalar(number: float, dtype: torch.dtype) -> Tensor:
    return torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype)


def _binary(operation: str, out: Tensor, x: Any, y: Any, alpha: float = 1) -> PreparedLaunch | None:
    dtype = torch.bool if operation in ("and", "or") else torch.float32
    if alpha != 1 or out.dtype != dtype:
        return None
    x, y = (t if isinstance(t, Tensor) else _scalar(t, dtype) for t in (x, y))
    return _strided(operation, out, x, y) if x.dtype == y.dtype == dtype else None


def _reversed_sub(out: Tensor, x: Tensor, y: Any, alpha: float = 1) -> PreparedLaunch | None:
    return _binary("sub", out, y, x, alpha)


def _unary(operation: str, out: Tensor, x: Tensor, **extra: float) -> PreparedLaunch | None:
    return _strided(operation, out, x, x, **extra) if x.dtype == torch.float32 else None


def _clamp(out: Tensor, x: Tensor, min: Any = None, max: Any = None) -> PreparedLaunch | None:
    low, high = -math.inf if min is None else min, math.inf if max is None else max
    if math.isnan(low) or math.isnan(high):
        return None
    return _unary("clamp", out, x, low=low, high=high)


def _where(out: Tensor, chosen: Tensor, x: Tensor, other: float) -> PreparedLaunch | None:
    serves = (chosen.dtype, x.dtype, out.dtype) == (torch.bool, torch.float32, torch.float32)
    return _strided("choose", out, x, chosen, low=other) if serves else None


def _embedding(
    out: Tensor, table: Tensor, indices: Tensor, *_: Any, **__: Any
) -> PreparedLaunch | None:
    if indices.dtype != torch.int64 or not out.is_contiguous():
        return None
    if table.shape[1] != 1 and table.stride(1) != 1:
        return None
    sizes = {
        "count": indices.numel(),
        "table_rows": table.shape[0],
        "table_stride": table.stride(0) * table.itemsize,
        "row_bytes": table.shape[1] * table.itemsize,
    }
    return prepared(
        "gather",
        (table, indices, out),
        lambda table, indices, out: dict(sizes, table=table, indices=indices.contiguous(), out=out),
    )


def index_offsets(shape: Any, strides: Any, indices: Sequence[Tensor | None]) -> Tensor:
    """Where the elements of `x[indices]` lie in an x of this layout."""
    offsets = torch.arange(span(shape, strides, torch.uint8), device="cpu")
    return aten.index.Tensor(offsets.as_strided(shape, strides), indices).contiguous()  # type: ignore[no-any-return]


def look_up(out: Tensor, x: Tensor, offsets: Tensor) -> PreparedLaunch | None:
    """`x[indices]`, for indices that are known ahead."""
    length = span(x.shape, x.stride(), torch.uint8)
    return _embedding(out, x.as_strided((length, 1), (1, 1)), offsets)


def _matmul(out: Tensor, x: Tensor, y: Tensor) -> PreparedLaunch | None:
    tiny = out.numel() * x.shape[-1] <= _TINY_PRODUCT and out.stride() == dense_strides(out.shape)
    if not tiny or out.dtype != torch.float32 or {x.dim(), y.dim()} - {2, 3}:
        return None
    batch, rows, depth, columns = out.shape[0] if out.dim() == 3 else 1, *x.shape[-2:], y.shape[-1]
    fields = {"batch": batch, "rows": rows, "depth": depth, "columns": columns}
    fields |= zip(("x_batch", "x_row", "x_depth"), strides_in(x, (batch, rows, depth)), strict=True)
    fields |= zip(
        ("y_batch", "y_depth", "y_column"), strides_in(y, (batch, depth, columns)), strict=True
    )
    return prepared("matmul", (x, y, out), lambda x, y, out: dict(fields, x=x, y=y, out=out))


STAND_INS: dict[Any, Callable[..., PreparedLaunch | None]] = {
    **{
        getattr(getattr(aten, name), overload): partial(_binary, name.strip("_"))
        for name in ("add", "sub", "mul", "div", "__and__", "__or__")
        for overload in ("Tensor", "Scalar")
    },
    **{
        getattr(aten, name).default: partial(_unary, name)
        for name in ("relu", "relu6", "tanh", "sigmoid", "silu", "hardsigmoid", "hardswish")
    },
    **dict.fromkeys((aten.rsub.Scalar, aten.rsub.Tensor), _reversed_sub),
    **dict.fromkeys((aten.clamp.default, aten.clip.default, aten.clamp_min.default), _clamp),
    **dict.fromkeys((aten.mm.default, aten.bmm.default, aten.matmul.default), _matmul),
    aten.hardtanh.default: lambda out, x, min_val=-1, max_val=1: _clamp(out, x, min_val, max_val),
    aten.neg.default: lambda out, x: _binary("mul", out, x, -1),
    aten.where.ScalarOther: _where,
    aten.embedding.default: _embedding,
}
