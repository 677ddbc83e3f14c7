"""Evens out the weights that meet one input, before they are rounded to bytes.

Models have a few inputs that are huge, and meet them with weights that are small or hardly differ.
So each input's weights give up a centre, whose product is exact, and are divided by their spread.
Both are found in a way that no large layer or row can dominate.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

_PIECE = 1 << 17  # Elements that are worked on together, so that temporaries stay in cache.
_SAMPLED_ROWS = 256
_LEAST_SPREAD = 1e-20  # of the largest, which is 1
# How many times larger a layer's error may be expected to grow by sharing a balance.
_MOST_HARM = 1.5


def centres_and_spreads(layers: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Of (columns, depth) weights."""
    samples = list(map(_sample, layers))
    centres = _centres(samples)
    wanted = torch.stack([_spreads(*each, centres) for each in zip(layers, samples, strict=True)])
    spreads = wanted.amax(0)
    return centres, (spreads / spreads.max()).nan_to_num_(1).clamp_(min=_LEAST_SPREAD)


def sharing_with_first(layers: Sequence[Tensor], block: int) -> list[int]:
    """Those that can have one balance, so that none is the worse for it.

    A layer's inputs are taken to be as large as its own spreads are small. The error follows the
    worst `block` of the balanced inputs, and that of the balanced weights.
    """

    def worst(ratios: Tensor) -> Tensor:
        squares = F.pad(ratios.nan_to_num_(1, torch.inf).square_(), (0, -ratios.shape[1] % block))
        return torch.sqrt(squares.unflatten(1, (-1, block)).sum(2).amax(1) / min(block, depth))

    sharing, depth = [0], layers[0].shape[1]
    if len(layers) == 1:
        return sharing
    samples = list(map(_sample, layers))
    pairs, centres = list(zip(layers, samples, strict=True)), _centres(samples)
    own = torch.stack([_spreads(layer, sample, _centres([sample])) for layer, sample in pairs])
    wanted = torch.stack([_spreads(*pair, centres) for pair in pairs])
    for candidate in range(1, len(layers)):
        tried = [*sharing, candidate]
        shared = wanted[tried].amax(0)
        if (worst(shared / own[tried]) * worst(wanted[tried] / shared)).max() < _MOST_HARM:
            sharing = tried
    return sharing


def _sample(layer: Tensor) -> Tensor:
    return layer[:: -(-len(layer) // _SAMPLED_ROWS)].float().nan_to_num(0, 0, 0)


def _centres(samples: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(samples)).T.contiguous().median(1).values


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
