"""`silu_mul`: the gated activation of SwiGLU feed-forward blocks."""

import torch.nn.functional as F
from torch import Tensor

from fused.formula import aten
from fused.formula.expressions import Expr
from fused.ops.pair import PairOp


class SiluMul(PairOp):
    schema = "silu_mul(Tensor gate, Tensor up) -> Tensor"

    def reference(self, gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate) * up

    def check(self, gate: Tensor, up: Tensor) -> None:
        self.check_broadcast(gate=gate, up=up)

    def expression(self, gate: Expr, up: Expr) -> Expr:
        return aten.ELEMENTWISE["silu"](gate) * up


SILU_MUL = SiluMul()


def silu_mul(gate: Tensor, up: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`F.silu(gate) * up`, with broadcasting.

    Args:
        gate: The operand of the SiLU.
        up: What that is multiplied by.
        out: A tensor for the result, which may be one of the inputs.

    Example:
        >>> gate, up = torch.randn(128, 2048).chunk(2, dim=-1)
        >>> y = fused.ops.silu_mul(gate, up)
    """
    return SILU_MUL.__call__(gate, up, out=out)
