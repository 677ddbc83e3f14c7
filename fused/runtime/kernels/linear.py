"""Linear layers and convolutions on a packed weight."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused.launch.kernel import Kernel
from fused.launch.layout import Axis, Operand, Output, contiguous, merge_axes
from fused.launch.plan import Fields
from fused.ops.elementwise import UNARY
from fused.runtime.kernels.base import RuntimeOp

NO_ACTIVATION = "scale"
# kPanel in csrc/linear/tile.h.
PANEL_WIDTHS = {"avx512-bf16": 64, "avx512": 64, "avx2": 16, "neon": 16, "scalar": 4}
_ROW_AXES = ("outer", "middle", "inner")


def beats_the_library(instruction_set: str) -> bool:
    """Not without vectors, nor against Accelerate, which has Apple's matrix unit to itself."""
    return instruction_set != "scalar" and sys.platform != "darwin"


@dataclass(frozen=True)
class Packing:
    """Stacks (columns, depth) weights, and cuts them into panels that are read front to back."""

    columns: int
    depth: int
    width: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return -(-self.columns // self.width), self.depth, self.width

    def __call__(self, *weights: Tensor, out: Tensor | None = None) -> Tensor:
        weight = weights[0] if len(weights) == 1 else torch.cat(weights)
        out = weight.new_empty(self.shape) if out is None else out
        whole, rest = divmod(self.columns, self.width)
        out[:whole] = weight[: whole * self.width].unflatten(0, (whole, self.width)).mT
        if rest:
            out[whole] = F.pad(weight[-rest:].T, (0, self.width - rest))
        return out


def _unpack(packed: Tensor, columns: int) -> Tensor:
    return packed.mT.flatten(0, 1)[:columns]


def _shared_fields(
    out: Operand, rows: Sequence[Axis], packed: Operand, bias: Operand | None, activation: str
) -> Fields:
    fields: dict[str, Operand | int | None] = {
        "out": out,
        "packed": packed,
        "bias": contiguous(bias),
        "columns": out.shape[-1],
        "activation": list(UNARY).index(activation),
    }
    axes = [Axis(1, (0,))] * (len(_ROW_AXES) - len(rows)) + list(rows)
    for name, axis in zip(_ROW_AXES, axes, strict=True):
        fields |= {name: axis.size, f"x_{name}": axis.strides[0]}
    return fields


class PackedLinear(RuntimeOp):
    name = "linear"

    def reference(
        self, x: Tensor, packed: Tensor, bias: Tensor | None, columns: int, activation: str
    ) -> Tensor:
        return UNARY[activation](F.linear(x, _unpack(packed, columns), bias), 1.0)

    def kernel(self, x: Tensor, *_: Any) -> Kernel:
        return Kernel("linear", "forward", torch.float32)

    def check(self, x: Tensor, packed: Tensor, *_: Any) -> None:
        if x.shape[-1] != packed.shape[1]:
            raise self.error(f"x must have {packed.shape[1]} features, but has {x.shape[-1]}")

    def outputs(self, x: Tensor, packed: Any, bias: Any, columns: int, _: str) -> list[Output]:
        return [Output((*x.shape[:-1], columns), x.dtype)]

    def fields(
        self, out: Operand, x: Operand, packed: Operand, bias: Any, _: int, activation: str
    ) -> Fields:
        rows = merge_axes(x.shape[:-1], [x.strides[:-1]])
        if len(rows) > len(_ROW_AXES) or (x.strides[-1] != 1 and x.shape[-1] > 1):
            x = x.contiguous()
            rows = merge_axes(x.shape[:-1], [x.strides[:-1]])
        shared = _shared_fields(out, rows, packed, bias, activation)
        return {**shared, "x": x, "segments": 1, "run": x.shape[-1]}


class PackedConvolution(RuntimeOp):
    """Without padding, from (batch, height, width, channels) to the same."""

    name = "convolution"

    def reference(
        self, x: Tensor, packed: Tensor, bias: Any, columns: int, activation: str, *window: Any
    ) -> Tensor:
        size, step = window
        weight = _unpack(packed, columns).unflatten(1, (*size, -1)).movedim(-1, 1)
        result = F.conv2d(x.movedim(-1, 1), weight, bias, step).movedim(1, -1)
        return UNARY[activation](result, 1.0)

    def kernel(self, x: Tensor, *_: Any) -> Kernel:
        return Kernel("linear", "forward", torch.float32)

    def check(self, x: Tensor, packed: Tensor, *rest: Any) -> None:
        size = rest[-2]
        fits = x.shape[1] >= size[0] and x.shape[2] >= size[1]
        if not fits or x.shape[3] * math.prod(size) != packed.shape[1]:
            raise self.error(f"a window of {size} does not fit an input of {tuple(x.shape)}")

    def outputs(self, x: Tensor, packed: Any, bias: Any, columns: int, *rest: Any) -> list[Output]:
        _, size, step = rest
        height, width = ((x.shape[1 + i] - size[i]) // step[i] + 1 for i in range(2))
        return [Output((len(x), height, width, columns), x.dtype)]

    def fields(self, out: Operand, x: Operand, packed: Operand, bias: Any, *rest: Any) -> Fields:
        _, activation, size, step = rest
        x = x.contiguous()
        image, line, pixel, _ = x.strides
        rows = merge_axes(out.shape[:3], [(image, line * step[0], pixel * step[1])])
        window = {"segments": size[0], "x_segment": line, "run": size[1] * x.shape[3]}
        return {**_shared_fields(out, rows, packed, bias, activation), "x": x, **window}


LINEAR = PackedLinear()
CONVOLUTION = PackedConvolution()
