"""What `weights=` and `activations=` ask for, and what that means for one layer.

In int8, each row of activations has its own scale, so a request's answer does not depend on the
rest of its batch. Each 64 values of the row are first mixed by a Hadamard rotation, which keeps an
outlier from swamping the others. Each output's weights have their own scales too, so a large layer
or row costs its neighbours no accuracy. Layers that read the same input share one rounding of it
only if their weights show that it suits them all. A row that holds a NaN or an infinity gives a row
of NaN.

Products in int8 need AVX2 or AVX-512 on x86, where they use VNNI if the processor has it, or the
dot-product extension on Arm under Linux. Those in bfloat16 need AVX-512 BF16, or Arm's BF16
extension.

Some processors' bfloat16 instructions gain nothing over float32's, so the two are timed when a
model is first captured. Where a format is missing or gains nothing, only the weights are narrowed,
and a warning says why if you asked for it.

- The model's own weights stay as they are. A call that its own code answers uses them, as before a
  capture is ready.
- A linear layer that torch runs is not narrowed, and a warning says so. Convolutions, attention,
  recurrent layers and a mixture's experts stay in float32.
- The error is about 1% of the size of a layer's terms, so an output in which large terms cancel
  loses more.
- With int8 products, a layer's outputs share the rounding of its input. If an input is hundreds of
  times larger than the others and only some outputs have tiny weights for it, those lose accuracy.
- A layer multiplies in float32 if it has fewer than 32 inputs or 16 outputs, more than 32,768
  inputs, or a number of rows that depends on the data.
"""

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
