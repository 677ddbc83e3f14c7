"""Evens out the weights that meet one input, before they are rounded to bytes.

Models have a few inputs that are huge, and meet them with weights that are small or hardly differ.
So each input's weights give up a centre, whose product is exact, and are divided by their spread.
Both are found in a way that no large layer or row can dominate.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_PIECE = 1 << 17  # Elements that are worked on together, so that temporaries stay in cache.
_SAMPLED_ROWS = 256
_LEAST_SPREAD, _LARGEST_SPREAD = 1e-3, 4  # A typical one is 1.


def centres_and_spreads(layers: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Of (columns, depth) weights."""
    sample = torch.cat([layer[:: -(-len(layer) // _SAMPLED_ROWS)].float() for layer in layers])
    centres = sample.nan_to_num_(0, 0, 0).T.contiguous().median(1).values
    spreads = torch.stack([_spreads(layer, centres) for layer in layers]).amax(0)
    return centres, spreads.clamp_(_LEAST_SPREAD, _LARGEST_SPREAD)


def _spreads(layer: Tensor, centres: Tensor) -> Tensor:
    """Every row counts alike, whatever its size."""
    shares = torch.zeros_like(centres)
    for piece in pieces(layer):
        rows, _ = balanced(piece, centres, centres.new_ones(()))
        squares = rows.div_(rows.abs().amax(1, keepdim=True)).square_()
        shares += squares.div_(squares.sum(1, keepdim=True)).nan_to_num_(0, 0, 0).sum(0)
    return (shares / shares.mean()).sqrt_().nan_to_num_(0)


def balanced(rows: Tensor, centres: Tensor, spreads: Tensor) -> tuple[Tensor, Tensor]:
    """The rows to round, and which of them gave up the centres: those that are smaller so."""
    plain, centred = rows.float() / spreads, (rows - centres).div_(spreads)
    is_centred = centred.abs().sum(1, keepdim=True) < plain.abs().sum(1, keepdim=True)
    return centred.where(is_centred, plain), is_centred[:, 0]


def pieces(weight: Tensor, unit: int = 1) -> Sequence[Tensor]:
    """Each but the last has a multiple of `unit` rows."""
    return torch.split(weight, max(_PIECE // (weight.shape[1] * unit), 1) * unit)
