"""`HashedLinear`, the module around `hashed_linear`."""

from typing import Any

import torch
from torch import Tensor, nn

from fused.launch.errors import ArgumentError
from fused.ops.hashed_linear import checked_seed, hashed_linear
from fused.ops.sparse import csr

_SEED_BYTES = 8


class HashedLinear(nn.Module):
    """A linear layer over any number of sparse features, with only `buckets` weights.

    The weights mean something only with their seed, so a state dict holds it, and loading one sets
    it. A state dict without that entry leaves the seed as it is.

    Args:
        out_features: The number of outputs.
        buckets: The number of weights.
        terms: Make each virtual weight a learned mix of this many buckets.
        bias: Whether it has a bias.
        seed: The seed of the hash.
        sparse_grad: Give the weight a sparse gradient. torch's SGD then allows no weight decay.
        device, dtype: Those of the parameters.

    Example:
        >>> features = torch.tensor([0, 2, 3]), torch.tensor([7, 2**60, -5]), torch.ones(3)
        >>> y = fused.ops.HashedLinear(out_features=32, buckets=4096, terms=2)(features)
    """

    def __init__(
        self,
        out_features: int,
        buckets: int,
        terms: int | None = None,
        bias: bool = True,
        *,
        seed: int = 0,
        sparse_grad: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, size in (("out_features", out_features), ("buckets", buckets), ("terms", terms)):
            if size is not None and not 1 <= size <= csr.MAX_SIZE:
                raise ArgumentError(
                    f"HashedLinear: {name} must be 1 to {csr.MAX_SIZE}, but is {size}"
                )
        checked_seed(seed)
        self.out_features, self.buckets, self.terms = out_features, buckets, terms
        self.seed, self.sparse_grad = seed, sparse_grad

        def parameter(size: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(size, device=device, dtype=dtype))

        self.weight = parameter(buckets)
        self.mixing = None if terms is None else parameter(terms)
        self.bias = parameter(out_features) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """A key's row of the virtual matrix starts at about unit length."""
        nn.init.normal_(self.weight, std=self.out_features**-0.5)
        if self.mixing is not None:
            nn.init.constant_(self.mixing, len(self.mixing) ** -0.5)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor | csr.Parts) -> Tensor:
        result = hashed_linear(
            input,
            self.weight,
            self.out_features,
            self.mixing,
            seed=self.seed,
            sparse_grad=self.sparse_grad,
        )
        return result if self.bias is None else result + self.bias

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # As bytes, which survive code that casts every tensor of a checkpoint to a half type.
        seed = checked_seed(self.seed).to_bytes(_SEED_BYTES, "little", signed=True)
        destination[prefix + "seed"] = torch.tensor(list(seed), dtype=torch.uint8, device="cpu")

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        """torch gives it a copy of the state dict. One without a seed leaves the layer's own."""
        if (stored := state_dict.pop(prefix + "seed", None)) is not None:
            is_whole = isinstance(stored, Tensor) and stored.shape == (_SEED_BYTES,)
            if not is_whole or not all(byte in range(256) for byte in stored.tolist()):
                raise ArgumentError(f"HashedLinear: {prefix}seed is not {_SEED_BYTES} bytes")
            seed = int.from_bytes(map(int, stored.tolist()), "little", signed=True)
            if seed != checked_seed(self.seed):
                self.seed = seed
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        return (
            f"out_features={self.out_features}, buckets={self.buckets}, terms={self.terms}, "
            f"bias={self.bias is not None}, seed={self.seed}, sparse_grad={self.sparse_grad}"
        )
