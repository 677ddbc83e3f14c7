"""`silu_mul`: the gated activation of SwiGLU feed-forward blocks."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fused.ops.elementwise import PairOp, pair_gradients


class SiluMul(PairOp):
    schema = "silu_mul(Tensor gate, Tensor up) -> Tensor"

    def reference(self, gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate) * up

    def check(self, gate: Tensor, up: Tensor) -> None:
        self.check_broadcast(gate=gate, up=up)

    def as_pair(self, gate: Any, up: Any) -> tuple[Any, Any, str, str, float]:
        return up, gate, "silu", "mul", 1.0

    def backward(self, wanted: Sequence[bool], *rest: Any) -> Sequence[Tensor | None]:
        return pair_gradients(wanted[::-1], *rest)[::-1]


SILU_MUL = SiluMul()


def silu_mul(gate: Tensor, up: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`F.silu(gate) * up`, with broadcasting."""
    return SILU_MUL(gate, up, out=out)
