"""`gelu`: either GELU, with an optional bias."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fused.ops.elementwise import PairOp

_UNARY = {"none": "gelu", "tanh": "gelu_tanh"}


class Gelu(PairOp):
    schema = 'gelu(Tensor x, Tensor? bias=None, str approximate="none") -> Tensor'

    def reference(self, x: Tensor, bias: Tensor | None = None, approximate: str = "none") -> Tensor:
        return F.gelu(x if bias is None else x + bias, approximate=approximate)

    def check(self, x: Tensor, bias: Tensor | None, approximate: str) -> None:
        if approximate not in _UNARY:
            raise self.error(f"approximate must be 'none' or 'tanh', but is {approximate!r}")
        if bias is not None and (x.dim() == 0 or bias.shape != x.shape[-1:]):
            raise self.error(
                f"bias must be a vector as long as x's last dimension, "
                f"but bias has shape {tuple(bias.shape)} and x has shape {tuple(x.shape)}"
            )

    def as_pair(self, x: Any, bias: Any, approximate: str) -> tuple[Any, Any, str, str, float]:
        return x, bias, "add", _UNARY[approximate], 1.0


GELU = Gelu()


def gelu(
    x: Tensor, bias: Tensor | None = None, approximate: str = "none", *, out: Tensor | None = None
) -> Tensor:
    """`F.gelu(x + bias, approximate=approximate)`, for a bias along the last dimension."""
    return GELU(x, bias, approximate, out=out)
