"""How a weight is laid out for the runtime's matrix products."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

# kPanel in csrc/linear/tile.h.
PANEL_WIDTHS = {"avx512-bf16": 64, "avx512": 64, "avx2": 16, "neon": 16, "scalar": 4}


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


def unpack(packed: Tensor, columns: int) -> Tensor:
    return packed.mT.flatten(0, 1)[:columns]
