"""Convolutions that are no single matrix product. Tensors are (batch, height, width, channels)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused.launch.kernel import Kernel
from fused.launch.kernel_op import KernelOp
from fused.launch.layout import Operand, Output, contiguous
from fused.launch.plan import Fields
from fused.runtime.kernels.activations import activate, activation_number
from fused.runtime.kernels.windows import Pair, positions, window_fields


class DepthwiseConvolution(KernelOp):
    """The weight is (height, width, channels). `margins` of zeros are in the order of `F.pad`."""

    name = "depthwise_convolution"

    def reference(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        activation: str,
        step: Pair,
        dilation: Pair,
        margins: Sequence[int],
    ) -> Tensor:
        padded, filters = F.pad(x.movedim(-1, 1), margins), weight.movedim(-1, 0).unsqueeze(1)
        result = F.conv2d(padded, filters, bias, step, 0, dilation, len(filters))
        return activate(result.movedim(1, -1), activation)

    def kernel(self, *_: Any) -> Kernel:
        return Kernel("depthwise", "forward", torch.float32)

    def check(self, x: Tensor, weight: Tensor, *rest: Any) -> None:
        _, height, width, channels = self.outputs(x, weight, *rest)[0].shape
        if height < 1 or width < 1 or channels != weight.shape[2]:
            raise self.error(f"a weight of {weight.shape} does not fit an input of {x.shape}")

    def outputs(self, x: Tensor, weight: Tensor, *rest: Any) -> list[Output]:
        *_, step, dilation, (left, right, top, bottom) = rest
        extent = x.shape[1] + top + bottom, x.shape[2] + left + right
        result = positions(extent, weight.shape[:2], step, dilation)
        return [Output((x.shape[0], *result, x.shape[3]), x.dtype)]

    def fields(
        self,
        out: Operand,
        x: Operand,
        weight: Operand,
        bias: Operand | None,
        activation: str,
        step: Pair,
        dilation: Pair,
        margins: Sequence[int],
    ) -> Fields:
        return {
            **window_fields(x.shape, out.shape[1:3], weight.shape[:2], step, dilation),
            "x": x.contiguous(),
            "weight": weight.contiguous(),
            "bias": contiguous(bias),
            "out": out,
            "left": margins[0],
            "top": margins[2],
            "activation": activation_number(activation),
        }


class GroupedConvolution(KernelOp):
    """Without padding. In the packed weight, each group's columns fill whole panels."""

    name = "grouped_convolution"

    def reference(
        self,
        x: Tensor,
        packed: Tensor,
        bias: Tensor | None,
        columns: int,
        activation: str,
        size: Pair,
        step: Pair,
        dilation: Pair,
        groups: int,
    ) -> Tensor:
        weight = packed.mT.reshape(groups, -1, *size, x.shape[3] // groups)[:, : columns // groups]
        weight = weight.flatten(0, 1).movedim(-1, 1)
        result = F.conv2d(x.movedim(-1, 1), weight, bias, step, 0, dilation, groups)
        return activate(result.movedim(1, -1), activation)

    def kernel(self, *_: Any) -> Kernel:
        return Kernel("grouped", "forward", torch.float32)

    def check(self, x: Tensor, packed: Tensor, *rest: Any) -> None:
        *_, size, _, _, groups = rest
        _, height, width, _ = self.outputs(x, packed, *rest)[0].shape
        if height < 1 or width < 1 or x.shape[3] * math.prod(size) != packed.shape[1] * groups:
            raise self.error(f"a window of {size} does not fit an input of {tuple(x.shape)}")

    def outputs(self, x: Tensor, *rest: Any) -> list[Output]:
        *_, columns, _, size, step, dilation, _ = rest
        result = positions(x.shape[1:3], size, step, dilation)
        return [Output((x.shape[0], *result, columns), x.dtype)]

    def fields(
        self,
        out: Operand,
        x: Operand,
        packed: Operand,
        bias: Operand | None,
        columns: int,
        activation: str,
        size: Pair,
        step: Pair,
        dilation: Pair,
        groups: int,
    ) -> Fields:
        return {
            **window_fields(x.shape, out.shape[1:3], size, step, dilation),
            "x": x.contiguous(),
            "packed": packed,
            "bias": contiguous(bias),
            "out": out,
            "columns": columns,
            "groups": groups,
            "activation": activation_number(activation),
        }


DEPTHWISE = DepthwiseConvolution()
GROUPED = GroupedConvolution()
