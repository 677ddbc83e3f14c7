"""Fit constant levels to a series, under a noise density learned from the series itself.

Hosted runners come in several speeds, so the noise of a real history is often a few narrow bands
far apart. Its variance, and even its ranks, hide a 5% step that moves every band. The bands
themselves show it plainly. So the fit alternates: find the best levels for a density, then take
the density from the residuals.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# Fewer points than this at one level are outliers.
MIN_RUN = 3

# The constants below were tuned on public asv histories; docs/verdicts.md has the scores.
_FIRST_PENALTY = 9.0  # log-likelihood that a step must gain under the first, guessed density
_PENALTY = 6.0  # and under a learned one
_PASSES = 3
_OUTLIER_SHARE = 0.06
_FINEST_WIDTH = 0.003  # below this, a quiet machine's harmless wandering would become steps

# Densities are tables over residuals, in bins of a third of the noise's width.
_BINS_PER_WIDTH = 3
_REACH = 400
_RESIDUAL = np.arange(-_REACH, _REACH + 1) / _BINS_PER_WIDTH


def _density(shape: Floats) -> NDArray[np.float32]:
    return (shape / float(shape.sum())).astype(np.float32)


_STUDENT = _density((1 + _RESIDUAL**2 / 3) ** -2)
_OUTLIERS = _OUTLIER_SHARE * _density(1 / (1 + (_RESIDUAL / 4) ** 2))
_KERNEL = _density(np.exp(-0.5 * (_RESIDUAL / 0.8) ** 2))
_KERNEL[_KERNEL < 1e-9] = 0


@dataclass(frozen=True)
class Fit:
    cuts: list[int]  # where each run starts, then the length of the series
    levels: Floats  # the candidates
    totals: NDArray[np.float32]  # [level, t]: log-likelihood of the first t points at that level
    width: float  # of the narrowest band of noise
    stickiness: float  # rank autocorrelation of the residuals, beyond what chance gives


def fit_levels(y: Floats) -> Fit:
    """Split `y`, which is finite and on a log-like scale, into runs. Errs towards too many."""
    n = len(y)
    width = _band_width(y)
    spacing = width / _BINS_PER_WIDTH
    bins = np.rint((y - y.min()) / spacing).astype(np.int64)
    candidates = _candidates(bins)
    offsets = np.clip(bins - candidates[:, None], -_REACH, _REACH) + _REACH

    guess = np.log((1 - _OUTLIER_SHARE) * _STUDENT + _OUTLIERS)
    totals = _running_totals(guess.take(offsets))
    cuts, chosen = best_partition(totals, _FIRST_PENALTY)
    outliers = _OUTLIERS.take(offsets)
    learned_from = None
    for done in range(_PASSES):
        if (found := (cuts, candidates[chosen].tolist())) == learned_from:
            break
        learned_from = found
        if done:
            # From here on the levels only settle, so those far from any in use can go.
            near = np.abs(candidates[:, None] - found[1]).min(axis=1) <= 2 * _BINS_PER_WIDTH
            candidates, offsets, outliers = candidates[near], offsets[near], outliers[near]
            chosen = candidates.searchsorted(found[1]).tolist()
        lengths = np.diff(cuts)
        # A run too short to be a level is noise about its neighbour's.
        level_of = np.repeat(np.where(lengths < MIN_RUN, np.roll(chosen, 1), chosen), lengths)
        residuals = offsets[level_of, np.arange(n)]
        counts = np.bincount(residuals, minlength=len(_KERNEL)).astype(np.float32)
        smoothed = np.convolve(counts, _KERNEL[_KERNEL > 0], "same")
        # Leave each point out of its own density, or it would vouch for wherever it now lies.
        others = smoothed.take(offsets) - _KERNEL.take(offsets - (residuals - _REACH), mode="clip")
        density = np.maximum(others, 0) * np.float32((1 - _OUTLIER_SHARE) / n) + outliers
        totals = _running_totals(np.log(density))
        cuts, chosen = best_partition(totals, _PENALTY)

    levels = y.min() + candidates * spacing
    stickiness = _stickiness(y - np.repeat(levels[chosen], np.diff(cuts)))
    return Fit(cuts, levels, totals, width, stickiness)


def best_partition(totals: NDArray[np.float32], penalty: float) -> tuple[list[int], list[int]]:
    """The cuts, and each run's level, that maximise the log-likelihood less `penalty` a cut.

    Exact. Each round allows one more cut and is a few whole-array operations, which in numpy is
    much cheaper than Viterbi's loop over the points.
    """
    by_time = np.ascontiguousarray(totals.T)
    n = len(by_time)
    scores, spare = np.full((2, 2 * n, len(totals)), -np.inf, np.float32)
    best = totals.max(axis=0)
    while True:
        opening = best - np.float32(penalty)
        opening[0] = 0
        np.subtract(opening[:, None], by_time, out=scores[n:])
        # A running maximum by doubling, which vectorises where `maximum.accumulate` does not.
        for power in range((n - 1).bit_length()):
            np.maximum(scores[n:], scores[n - 2**power : -(2**power)], out=spare[n:])
            scores, spare = spare, scores
        scores[n:] += by_time
        previous, best = best, np.ascontiguousarray(scores[n:].T).max(axis=0)
        if (best - previous).max() < 0.01:
            break
    cuts, chosen = [n - 1], []
    while (end := cuts[-1]) > 0:
        level = int(scores[n + end].argmax())
        chosen.append(level)
        cuts.append(int((opening[:end] - totals[level, :end]).argmax()))
    return cuts[::-1], chosen[::-1]


def _candidates(bins: NDArray[np.int64]) -> NDArray[np.int64]:
    """The levels worth trying, whose number sets the cost: every other bin, where points gather."""
    levels = np.unique(bins & ~1)
    ordered = np.sort(bins)
    reach = 3 * _BINS_PER_WIDTH
    support = ordered.searchsorted(levels + reach) - ordered.searchsorted(levels - reach)
    return levels[support >= min(2, support.max())]


def _running_totals(log_density: NDArray[np.float32]) -> NDArray[np.float32]:
    totals = np.zeros((len(log_density), log_density.shape[1] + 1), np.float32)
    np.cumsum(log_density, axis=1, out=totals[:, 1:])
    return totals


def _band_width(y: Floats) -> float:
    """A low quantile of the moves between neighbours, since many moves cross between bands."""
    moves = np.sort(np.abs(np.diff(y)))
    if moves[len(moves) * 2 // 3] == 0:
        # A count without noise, in which every lasting move is real.
        smallest = moves[moves > 0].min(initial=np.inf)
        return float(np.clip(smallest / 100, 1e-12, _FINEST_WIDTH))
    return max(float(moves[len(moves) // 4]), _FINEST_WIDTH)


def _stickiness(residuals: Floats) -> float:
    centred = np.searchsorted(np.sort(residuals), residuals) * 1.0
    centred -= centred.mean()
    spread = centred @ centred
    if np.mean(np.diff(residuals) == 0) > 0.5 or spread == 0:
        return 0.0
    return max(0.0, float(centred[1:] @ centred[:-1] / spread) - 0.5 / len(residuals) ** 0.5)
