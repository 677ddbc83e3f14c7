"""How a weight is laid out for the runtime's matrix products: see csrc/linear/formats.h."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fused.errors import UsageError

# kPanel in csrc/linear/tile.h.
PANEL_WIDTHS = {"avx512-bf16": 64, "avx512": 64, "avx2": 16, "neon": 16, "scalar": 4}
# What `weights=` may ask for.
NARROW_FORMATS = {"bfloat16": torch.bfloat16, "int8": torch.int8}
_BLOCK, _WORD, _SCALE_BYTES = 64, 4, 2
_LEAST_SPREAD = 1e-6  # of the largest
_PIECE = 1 << 17  # Elements that are rounded together, so that temporaries stay in cache.


def check_format(weights: object) -> None:
    if weights is not None and not (isinstance(weights, str) and weights in NARROW_FORMATS):
        raise UsageError(f"weights must be None, 'bfloat16' or 'int8', not {weights!r:.40}")


def format_for(held: torch.dtype, weights: str | None) -> torch.dtype:
    """The one that was asked for, unless the model's own is as small."""
    asked = NARROW_FORMATS[weights] if weights else held
    return asked if asked.itemsize < held.itemsize else held


def panel_rows(depth: int, dtype: torch.dtype) -> int:
    """In int8, scales take up rows too."""
    if dtype != torch.int8:
        return depth
    return -(-depth // _BLOCK) * _SCALE_BYTES + -(-depth // _WORD) * _WORD


@dataclass(frozen=True)
class Packing:
    """Stacks (columns, depth) weights, and cuts them into panels that are read front to back."""

    columns: int
    depth: int
    width: int
    dtype: torch.dtype = torch.float32

    @property
    def shape(self) -> tuple[int, int, int]:
        """In int8, two more panels hold the centres and the spreads."""
        panels = -(-self.columns // self.width) + 2 * (self.dtype == torch.int8)
        return panels, panel_rows(self.depth, self.dtype), self.width

    def __call__(self, *weights: Tensor, out: Tensor | None = None) -> Tensor:
        weight = weights[0] if len(weights) == 1 else torch.cat(weights)
        out = weight.new_empty(self.shape, dtype=self.dtype) if out is None else out
        if self.dtype == torch.int8:
            _quantise(weight, out)
        else:
            _cut(weight, out)
        return out


def _cut(weight: Tensor, out: Tensor) -> None:
    width = out.shape[-1]
    whole, rest = divmod(len(weight), width)
    out[:whole] = weight[: whole * width].unflatten(0, (whole, width)).mT
    if rest:
        out[whole] = F.pad(weight[-rest:].T, (0, width - rest))


def _quantise(weight: Tensor, out: Tensor) -> None:
    """Each input's weights are first centred, and scaled to a like spread.

    Models have a few inputs that are huge, and meet them with weights that hardly differ.
    """
    depth, width = weight.shape[1], out.shape[-1]
    step = max(_PIECE // (depth * width), 1)
    pieces = weight.split(step * width)
    centres = weight.mean(0, dtype=torch.float32).nan_to_num(0, 0, 0)
    squares = torch.stack([(columns - centres).square_().sum(0) for columns in pieces]).sum(0)
    spreads = (squares / len(weight)).sqrt().nan_to_num(1, 1, 1)
    spreads = spreads.clamp(min=_LEAST_SPREAD * float(spreads.max()) or 1)
    out[-2:] = 0
    for panel, numbers in zip(out[-2:], (centres, spreads), strict=True):
        panel.flatten()[: numbers.nbytes] = numbers.view(torch.int8)
    for panels, columns in zip(out[:-2].split(step), pieces, strict=True):
        blocks = centres.new_zeros(len(panels), depth + -depth % _BLOCK, width)
        _cut((columns - centres) / spreads, blocks[:, :depth])
        stored = _scales_and_words(blocks.unflatten(1, (-1, _BLOCK))).flatten(1)
        panels.flatten(1).copy_(stored[:, : panels[0].numel()])


def _scales_and_words(blocks: Tensor) -> Tensor:
    """From (..., row, column) floats to (..., byte)."""
    # Raised by bfloat16's rounding, so that no value falls outside a byte.
    scales = (blocks.abs().amax(-2, keepdim=True) * ((1 + 2**-7) / 127)).bfloat16()
    steps = (blocks / scales).nan_to_num_(0, 0, 0).unflatten(-2, (-1, _WORD))
    words = torch.empty(steps.mT.shape, dtype=torch.int8, device=blocks.device)
    fraction = steps.new_zeros(())
    for byte in range(_WORD):  # The kernel reads each with the ones before it as its fraction.
        chosen = (steps[..., byte, :] - fraction).round_().clamp_(-128, 127)
        words[..., byte] = chosen
        fraction = (chosen.remainder_(256) + fraction) / 256
    return torch.cat([scales.view(torch.int8).flatten(-2), words.flatten(-3)], -1)


def unpack(packed: Tensor, columns: int, depth: int) -> Tensor:
    """The (columns, depth) weight that the kernel multiplies by."""
    if packed.dtype == torch.int8:
        packed = _dequantised(packed, depth)
    return packed.mT.flatten(0, 1)[:columns]


def _dequantised(packed: Tensor, depth: int) -> Tensor:
    centres, spreads = (x.flatten()[: 4 * depth].view(torch.float32) for x in packed[-2:])
    rows = _SCALE_BYTES + _BLOCK
    blocks = F.pad(packed[:-2], (0, 0, 0, -packed.shape[1] % rows)).unflatten(1, (-1, rows))
    scales = blocks[:, :, :_SCALE_BYTES].flatten(2).view(torch.bfloat16)
    words = blocks[:, :, _SCALE_BYTES:].unflatten(2, (-1, _WORD)).flatten(3).view(torch.int32)
    steps = torch.stack([words << 24 - 8 * byte for byte in range(_WORD)], 3) / 2**24
    rounded = (steps.flatten(2, 3) * scales[:, :, None]).flatten(1, 2)[:, :depth]
    return torch.addcmul(centres[:, None], rounded, spreads[:, None])
