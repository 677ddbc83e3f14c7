"""What `weights=` and `activations=` ask for, and what that means for one layer."""

from dataclasses import dataclass

import torch

from fused.errors import UsageError

NARROW_FORMATS = {"bfloat16": torch.bfloat16, "int8": torch.int8}


@dataclass(frozen=True)
class Precision:
    weights: str | None = None
    activations: str | None = None

    def __post_init__(self) -> None:
        for option, asked in vars(self).items():
            if asked is not None and not (isinstance(asked, str) and asked in NARROW_FORMATS):
                raise UsageError(f"{option} must be None, 'bfloat16' or 'int8', not {asked!r:.40}")
        if self.activations == "int8" and self.weights != "int8":
            raise UsageError(
                "activations='int8' needs weights='int8' too, since both are multiplied as integers"
            )
        if self.activations == "bfloat16" and self.weights == "int8":
            raise UsageError("int8 weights go with activations='int8' or None, not 'bfloat16'")

    @property
    def of_weights(self) -> str | None:
        return self.weights or self.activations

    def weight_type(self, held: torch.dtype) -> torch.dtype:
        """The one that was asked for, unless the model's own is as small."""
        asked = NARROW_FORMATS[self.of_weights] if self.of_weights else held
        return asked if asked.itemsize < held.itemsize else held

    def product_type(self, held: torch.dtype) -> torch.dtype | None:
        """What the inputs are to be rounded to. A model in bfloat16 rounds them so itself."""
        if self.activations:
            return NARROW_FORMATS[self.activations]
        return held if held == self.weight_type(held) == torch.bfloat16 else None


EXACT = Precision()
