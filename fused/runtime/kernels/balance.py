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
_LEAST_SPREAD = 1e-20  # of the largest, which is 1
# One layer's large weights may raise an input's spread this far above what another layer wants.
_MOST_HARM = 4


def centres_and_spreads(layers: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Of (columns, depth) weights."""
    samples = [
        layer[:: -(-len(layer) // _SAMPLED_ROWS)].float().nan_to_num(0, 0, 0) for layer in layers
    ]
    centres = torch.cat(samples).T.contiguous().median(1).values
    wanted = torch.stack([_spreads(*each, centres) for each in zip(layers, samples, strict=True)])
    spreads = wanted.amax(0).minimum(_MOST_HARM * wanted.amin(0).clamp_(min=1))
    return centres, (spreads / spreads.max()).nan_to_num_(1).clamp_(min=_LEAST_SPREAD)


def _spreads(layer: Tensor, sample: Tensor, centres: Tensor) -> Tensor:
    """A typical one is 1. Every row counts alike, whatever its size."""
    # An input whose weights are all large would make up most of each row, so it is lowered first.
    sample, _ = balanced(sample, centres, centres.new_ones(()))
    logarithms = sample.abs_().log_().nan_to_num_(torch.nan, torch.nan, torch.nan)
    sizes = (logarithms - logarithms.nanmean(1, keepdim=True)).nanmean(0)
    lowered = (sizes - sizes.nanmedian()).nan_to_num_(0).clamp_(min=0).exp_()
    shares = torch.zeros_like(centres)
    for piece in pieces(layer):
        rows, _ = balanced(piece, centres, lowered)
        squares = rows.div_(rows.abs().amax(1, keepdim=True)).square_()
        shares += squares.div_(squares.sum(1, keepdim=True)).nan_to_num_(0, 0, 0).sum(0)
    return (shares / shares.mean()).sqrt_().nan_to_num_(0) * lowered


def balanced(rows: Tensor, centres: Tensor, spreads: Tensor) -> tuple[Tensor, Tensor]:
    """The rows to round, and which of them gave up the centres: those that are smaller so."""
    plain, centred = rows.float() / spreads, (rows - centres).div_(spreads)
    is_centred = centred.abs().sum(1, keepdim=True) < plain.abs().sum(1, keepdim=True)
    return centred.where(is_centred, plain), is_centred[:, 0]


def pieces(weight: Tensor, unit: int = 1) -> Sequence[Tensor]:
    """Each but the last has a multiple of `unit` rows."""
    return torch.split(weight, max(_PIECE // (weight.shape[1] * unit), 1) * unit)
