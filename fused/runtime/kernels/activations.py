"""The activations that the runtime's kernels can apply to their results."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from fused.ops.elementwise import UNARY

NO_ACTIVATION = "scale"
# In the order of kActivations in csrc/linear/activation.h.
ACTIVATIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    **UNARY,
    "relu6": lambda x, _: F.relu6(x),
    "hardsigmoid": lambda x, _: F.hardsigmoid(x),
    "hardswish": lambda x, _: F.hardswish(x),
}


def activate(x: Tensor, activation: str) -> Tensor:
    return ACTIVATIONS[activation](x, 1.0)


def activation_number(activation: str) -> int:
    return list(ACTIVATIONS).index(activation)
