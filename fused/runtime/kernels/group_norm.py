"""Group norm, and the activation after it."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fused.launch.kernel import Kernel
from fused.launch.layout import Operand, Output, contiguous
from fused.launch.plan import Fields
from fused.runtime.kernels.activations import activate, activation_number
from fused.runtime.kernels.channels_last import ChannelsLastOp, channels_last, without_gaps

_MAX_CHANNELS = 4096  # kMaxChannels in csrc/group_norm/forward.cpp


class GroupNorm(ChannelsLastOp):
    name = "group_norm"

    def reference(
        self,
        x: Tensor,
        groups: int,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        activation: str,
    ) -> Tensor:
        return activate(F.group_norm(x, groups, weight, bias, eps), activation)

    def kernel(self, x: Tensor, *rest: Any) -> Kernel | None:
        groups = rest[0]
        serves = x.shape[1] % groups == 0 and x.shape[1] // groups <= _MAX_CHANNELS
        return super().kernel(x) if serves else None

    def outputs(self, x: Tensor, *_: Any) -> list[Output]:
        return [channels_last(x.shape)]

    def fields(
        self,
        out: Operand,
        x: Operand,
        groups: int,
        weight: Operand | None,
        bias: Operand | None,
        eps: float,
        activation: str,
    ) -> Fields:
        return {
            "x": without_gaps(x),
            "weight": contiguous(weight),
            "bias": contiguous(bias),
            "out": out,
            "images": x.shape[0],
            "pixels": math.prod(x.shape[2:]),
            "channels": x.shape[1],
            "groups": groups,
            "activation": activation_number(activation),
            "eps": eps,
        }


GROUP_NORM = GroupNorm()
