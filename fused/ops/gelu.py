"""`gelu`: either GELU, with an optional bias."""

import torch.nn.functional as F
from torch import Tensor

from fused.formula import aten
from fused.formula.expressions import Expr
from fused.ops.pair import PairOp


class Gelu(PairOp):
    schema = 'gelu(Tensor x, Tensor? bias=None, str approximate="none") -> Tensor'

    def reference(self, x: Tensor, bias: Tensor | None = None, approximate: str = "none") -> Tensor:
        return F.gelu(x if bias is None else x + bias, approximate=approximate)

    def check(self, x: Tensor, bias: Tensor | None, approximate: str) -> None:
        if approximate not in ("none", "tanh"):
            raise self.error(f"approximate must be 'none' or 'tanh', but is {approximate!r}")
        if bias is not None and (x.dim() == 0 or bias.shape != x.shape[-1:]):
            raise self.error(
                f"bias must be a vector as long as x's last dimension, "
                f"but bias has shape {tuple(bias.shape)} and x has shape {tuple(x.shape)}"
            )

    def expression(self, x: Expr, bias: Expr | None, approximate: str) -> Expr:
        return aten.ELEMENTWISE["gelu"](x if bias is None else x + bias, approximate)


GELU = Gelu()


def gelu(
    x: Tensor, bias: Tensor | None = None, approximate: str = "none", *, out: Tensor | None = None
) -> Tensor:
    """`F.gelu(x + bias, approximate=approximate)`, for a bias along the last dimension.

    Args:
        x: The input.
        bias: One value for each element of the last dimension.
        approximate: "none" for the exact function, or "tanh".
        out: A tensor for the result, which may be one of the inputs.

    Example:
        >>> x = torch.randn(128, 768)
        >>> y = fused.ops.gelu(x, torch.randn(768))
    """
    return GELU.__call__(x, bias, approximate, out=out)
