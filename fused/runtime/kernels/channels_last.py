"""The base of ops on (batch, channels, ...) whose kernels want the channels side by side."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused.launch.kernel import Kernel
from fused.launch.kernel_op import KernelOp
from fused.launch.layout import Operand, Output


class ChannelsLastOp(KernelOp):
    """It serves what our convolutions leave. Any other layout stays with torch, uncopied."""

    def kernel(self, x: Tensor, *_: Any) -> Kernel | None:
        serves = x.shape[1] > 1 and x.stride(1) == 1
        return Kernel(self.name, "forward", torch.float32) if serves else None


def channels_last(shape: Sequence[int]) -> Output:
    return Output(shape, torch.float32, (0, *range(2, len(shape)), 1))


def without_gaps(x: Operand) -> Operand:
    return x.laid_out_as(x.shape, channels_last(x.shape).strides)
