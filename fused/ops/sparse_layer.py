"""`SparseLinear`, the module around `sparse_linear`."""

from typing import Self

import torch
from torch import Tensor, nn

from fused.launch.errors import ArgumentError
from fused.ops.sparse import csr
from fused.ops.sparse_linear import SPARSE_LINEAR, sparse_linear


class SparseLinear(nn.Module):
    """`nn.Linear` with a fixed, random pattern of weights: the fraction `density` of them.

    The stored weights are one ordinary parameter, `values`, so any optimiser trains them. A state
    dict loads into any layer of the same shape with as many values.

    Args:
        in_features, out_features: The sizes of the input and the output.
        density: The share of the weights that exist.
        bias: Whether it has a bias.
        activation: "relu", "tanh", "sigmoid", "silu", "gelu" or "gelu_tanh".
        device, dtype: Those of the parameters.

    Example:
        >>> dense = torch.randn(256, 64) * (torch.rand(256, 64) < 0.1)
        >>> y = fused.ops.SparseLinear.from_weight(dense)(torch.randn(8, 64))
    """

    crow_indices: Tensor
    col_indices: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        density: float,
        bias: bool = True,
        activation: str | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not 0 <= density <= 1:
            raise ArgumentError(f"SparseLinear: density must lie in [0, 1], but is {density}")
        for name, size in (("in_features", in_features), ("out_features", out_features)):
            if not 1 <= size <= csr.MAX_SIZE:
                raise ArgumentError(
                    f"SparseLinear: {name} must be 1 to {csr.MAX_SIZE}, but is {size}"
                )
        SPARSE_LINEAR.check_activation("none" if activation is None else activation)
        self.in_features, self.out_features, self.activation = in_features, out_features, activation
        entries = round(density * in_features * out_features)
        offsets, columns = _random_pattern(out_features, in_features, entries)
        values = torch.empty(entries, device=device, dtype=dtype)
        self._store(offsets, columns, values)
        self.bias = nn.Parameter(values.new_empty(out_features)) if bias else None
        self.reset_parameters()

    @classmethod
    def from_weight(
        cls, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
    ) -> Self:
        """A layer with a copy of `bias` and of `weight`, which is CSR, or dense with zeros."""
        if weight.dim() != 2:
            raise ArgumentError(
                f"SparseLinear: weight must be a matrix, but has shape {tuple(weight.shape)}"
            )
        weight = weight.detach()
        weight = weight.to_sparse_csr() if weight.layout == torch.strided else weight
        (offsets, columns, values), _ = csr.unpack(SPARSE_LINEAR, "weight", weight)
        layer = cls(weight.shape[1], weight.shape[0], 0, False, activation)
        # Before the indices are narrowed, which could turn a wrong one into a valid one.
        probe = values.new_empty(0, layer.in_features)
        SPARSE_LINEAR.check(probe, offsets, columns, values, bias, "none")
        SPARSE_LINEAR.explain(probe, offsets, columns)
        layer._store(offsets, columns, values.clone())
        layer.bias = None if bias is None else nn.Parameter(bias.detach().clone())
        return layer

    def _store(self, offsets: Tensor, columns: Tensor, values: Tensor) -> None:
        # With few rows the time goes into reading the weight, of which int32 saves a third.
        dtype = torch.int32 if len(values) <= csr.MAX_SIZE else torch.int64
        self.register_buffer("crow_indices", offsets.to(values.device, dtype, copy=True))
        self.register_buffer("col_indices", columns.to(values.device, dtype, copy=True))
        self.values = nn.Parameter(values)

    def reset_parameters(self) -> None:
        """As `nn.Linear` does, but for the number of inputs that an output really has."""
        bound = max(len(self.values) / self.out_features, 1) ** -0.5
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    @property
    def weight(self) -> Tensor:
        """A CSR tensor on the same memory, with no gradient."""
        parts = (self.crow_indices, self.col_indices, self.values.detach())
        shape = (self.out_features, self.in_features)
        return torch.sparse_csr_tensor(*parts, shape, check_invariants=False)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != (self.in_features,):
            raise ArgumentError(
                f"SparseLinear: x's last dimension must be in_features, {self.in_features}, "
                f"but x has shape {tuple(x.shape)}"
            )
        weight = (self.crow_indices, self.col_indices, self.values)
        return sparse_linear(x, weight, self.bias, self.activation)

    def extra_repr(self) -> str:
        density = len(self.values) / (self.in_features * self.out_features)
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"density={density:.3g}, bias={self.bias is not None}, activation={self.activation}"
        )


def _random_pattern(rows: int, width: int, entries: int) -> tuple[Tensor, Tensor]:
    """The entries shared evenly among the rows, without ever holding the whole matrix."""
    offsets = torch.tensor([row * entries // rows for row in range(rows + 1)], device="cpu")
    columns = torch.empty(entries, dtype=torch.int64, device="cpu")
    for chosen in columns.split(offsets.diff().tolist()) if entries else ():
        chosen.copy_(torch.randperm(width, device="cpu")[: len(chosen)].sort().values)
    return offsets, columns
