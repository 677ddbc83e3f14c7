"""Find the steps in one history. This is mathematics only; `regressions` holds the policy."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from fused.errors import UsageError
from fused.perf.regressions.levels import MIN_RUN, Fit, Floats, fit_levels

# A long history is fitted in overlapping blocks, because its noise changes over the years.
_BLOCK, _OVERLAP = 240, 60
# Points on each side of a step that say how large it is.
_SIDE = 40
# Machines wander by this much, so a smaller step counts only if it dwarfs the noise.
_SMALL_STEP, _CLEAR_OF_NOISE = 0.025, 8
# Log-likelihood that a step needs. Bursts of noise pass for short runs, so those need more.
_EVIDENCE, _SHORT_RUN_EVIDENCE = 8.0, 20.0
_STICKINESS_DISCOUNT = 6.0
# Short of overwhelming evidence, the ranks on the two sides must differ too.
_RANK_Z, _OVERWHELMING = 2.6, 25.0
_CROWDING, _STRONG = 1.0, 5.0
_SLOPE_Z = 3.5
# The learned density is overconfident about where a step lies.
_LOCATION_TEMPER = 0.6


@dataclass(frozen=True)
class Step:
    index: int  # the first point after the change
    earliest: int  # `index` lies in [earliest, latest] with about 90% probability
    latest: int
    before: float
    after: float
    after_low: float  # a 95% interval for `after`, taking `before` as given
    after_high: float
    evidence: float  # as a multiple of the least that is reported, so at least 1


@dataclass(frozen=True)
class _Cut:
    index: int
    earliest: int
    latest: int
    evidence: float


def change_points(values: Iterable[float | None]) -> list[int]:
    """The index of the first point after each lasting change of level.

    None, NaN and infinities are gaps: they keep their place and are otherwise ignored. Outliers,
    gradual drift and switching between runners of different speeds are not changes. A level has
    to last for three points.

    >>> change_points([10, 10, 10, 10, None, 12, 12, 30, 12, 12])
    [5]
    """
    series = _as_series(values)
    present = np.flatnonzero(np.isfinite(series))
    return [int(present[cut.index]) for cut in _find_cuts(series[present])]


def find_steps(values: Iterable[float | None]) -> list[Step]:
    """The steps that `change_points` finds, each with its size and how sure it is."""
    series = _as_series(values)
    present = np.flatnonzero(np.isfinite(series))
    points = series[present]
    cuts = _find_cuts(points)
    edges = [0, *(cut.index for cut in cuts), len(points)]
    steps = []
    for start, cut, end in zip(edges, cuts, edges[2:], strict=False):
        where = present[[cut.index, cut.earliest, cut.latest]].tolist()
        before, after, low, high = shift(*sides_of(points, start, cut.index, end))
        steps.append(Step(where[0], where[1], where[2], before, after, low, high, cut.evidence))
    return steps


def sides_of(values: Floats, start: int, cut: int, end: int) -> tuple[Floats, Floats]:
    """The finite values nearest to a cut on each side, as far as the neighbouring cuts."""
    left, right = values[start:cut], values[cut:end]
    return left[np.isfinite(left)][-_SIDE:], right[np.isfinite(right)][:_SIDE]


def shift(left: Floats, right: Floats) -> tuple[float, float, float, float]:
    """The level of `left`, and that of `right` with its 95% interval (Hodges and Lehmann).

    Comparing all pairs lines the bands of noise up, where two medians may fall in different ones.
    """
    before = float(np.median(left))
    positive = min(left.min(), right.min()) > 0
    moved = right[:, None] * (before / left) if positive else right[:, None] + (before - left)
    moved = np.sort(moved, axis=None)
    margin = 1.96 * (len(moved) * (len(left) + len(right) + 1) / 12) ** 0.5
    outside = max(0, int(len(moved) / 2 - margin))
    return before, float(np.median(moved)), float(moved[outside]), float(moved[-1 - outside])


def _as_series(values: Iterable[float | None]) -> Floats:
    try:
        if hasattr(values, "to_numpy"):
            values = values.to_numpy(dtype=float, na_value=np.nan)
        series = np.asarray(values if isinstance(values, np.ndarray) else list(values), dtype=float)
    except (TypeError, ValueError) as error:
        raise UsageError(f"a history is a sequence of numbers, None for a gap: {error}") from None
    if series.ndim != 1:
        raise UsageError(f"a history has one value for each commit, but got shape {series.shape}")
    return series


def _find_cuts(points: Floats) -> list[_Cut]:
    if len(points) < 2 * MIN_RUN or points.min() == points.max():
        return []
    if points.min() > 0:
        y = np.log(points)
    else:
        y = np.arcsinh(4 * points / np.median(np.abs(points[points != 0])))
    blocks = max(1, round((len(y) - _OVERLAP) / (_BLOCK - _OVERLAP)))
    cuts: list[_Cut] = []
    for start, end in pairwise(np.linspace(0, len(y) - _OVERLAP, blocks + 1).astype(int).tolist()):
        found = _cuts_in_block(y[start : end + _OVERLAP], start)
        if start:
            seam = _quietest_seam(start, [cut.index for cut in cuts[-_OVERLAP:] + found])
            while cuts and cuts[-1].index >= seam:
                cuts.pop()
            found = [cut for cut in found if cut.index >= seam]
        cuts += found
    return cuts


def _quietest_seam(start: int, steps: list[int]) -> int:
    """Where to pass to the next block: far from any step, which the two may place differently."""
    seams = start + np.arange(_OVERLAP // 4, _OVERLAP * 3 // 4)
    clearance = np.abs(seams[:, None] - np.array(steps)).min(axis=1, initial=_OVERLAP)
    return int(seams[clearance.argmax()])


def _cuts_in_block(y: Floats, offset: int) -> list[_Cut]:
    fit = fit_levels(y)
    edges, scores = _prune(y, fit)
    # Flat levels climb a slope as a staircase, so take the slope out and look again.
    # Before pruning too: against a slope, a true step can look too small to keep.
    if len(fit.cuts) > 2 and (
        _is_sloping(y, edges) or (edges != fit.cuts and _is_sloping(y, fit.cuts))
    ):
        # Few pairs this far apart straddle a step, so their median is the slope alone.
        lag = len(y) // 8 + 1
        slope = _median(y[lag:] - y[:-lag]) / lag
        y = y - slope * np.arange(len(y))
        fit = fit_levels(y)
        edges, scores = _prune(y, fit)
    cuts = []
    for i, score in enumerate(scores):
        edges[i + 1], earliest, latest = _locate(fit, *edges[i : i + 3])
        cuts.append(_Cut(offset + edges[i + 1], offset + earliest, offset + latest, score))
    return cuts


def _prune(y: Floats, fit: Fit) -> tuple[list[int], list[float]]:
    """Drop the weakest cut until all that are left stand up. Gives the edges and cuts' scores."""
    noise = _median(np.abs(np.diff(y)))
    edges = list(fit.cuts)
    scores = [_score(y, fit, noise, *edges[i : i + 3]) for i in range(len(edges) - 2)]
    while scores and min(scores) < _needed(scores):
        weakest = scores.index(min(scores))
        del scores[weakest], edges[weakest + 1]
        for i in range(max(weakest - 1, 0), min(weakest + 1, len(scores))):
            scores[i] = _score(y, fit, noise, *edges[i : i + 3])
    return edges, scores


def _needed(scores: list[float]) -> float:
    """Many middling cuts mean a restless machine. Strong ones do not raise the bar for others."""
    middling = sum(1 <= score < _STRONG for score in scores)
    return 1 + _CROWDING * max(0, middling - 2)


def _is_sloping(y: Floats, edges: list[int]) -> bool:
    """Whether the runs share a slope that stands clear of the noise."""
    runs = [y[start:end] for start, end in pairwise(edges)]
    residuals = np.concatenate([run - _median(run) for run in runs])
    limit = 4 * _median(np.abs(residuals))
    residuals = residuals.clip(-limit, limit)
    places = np.concatenate([np.arange(len(run)) - (len(run) - 1) / 2 for run in runs])
    if not places.any():
        return False
    slope = float(places @ residuals / (places @ places))
    error = np.std(residuals - slope * places) / (places @ places) ** 0.5
    return bool(abs(slope) > _SLOPE_Z * error)


def _median(values: Floats) -> float:
    """numpy's spends most of its time, on arrays this short, before it starts."""
    ordered = np.sort(values)
    return float(ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2


def _two_levels(fit: Fit, start: int, cut: int, end: int) -> tuple[int, int, float]:
    """The best level for each side, and the log-likelihood that they gain over a single one."""
    left = fit.totals[:, cut] - fit.totals[:, start]
    right = fit.totals[:, end] - fit.totals[:, cut]
    gain = left.max() + right.max() - (left + right).max()
    return int(left.argmax()), int(right.argmax()), float(gain)


def _score(y: Floats, fit: Fit, noise: float, start: int, cut: int, end: int) -> float:
    """The evidence for a cut, 1 being just enough. Ruled-out cuts score by the order to drop in."""
    old, new, gain = _two_levels(fit, start, cut, end)
    shortest = min(cut - start, end - cut)
    if shortest < MIN_RUN:
        return -3 - 1 / (1 + gain)
    near = y[max(start, cut - _SIDE) : min(end, cut + _SIDE)]
    is_after = np.arange(len(near)) >= min(cut - start, _SIDE)
    rise = fit.levels[new] - fit.levels[old]
    residuals = near - np.where(is_after, fit.levels[new], fit.levels[old])
    typical = np.abs(residuals) < max(3 * fit.width, abs(rise) / 2)
    size = _size_unless_drift(near, is_after, typical)
    # On a smooth curve, no single move comes near the distance between the levels.
    if size is None or np.abs(np.diff(y[cut - MIN_RUN : cut + MIN_RUN])).max() < size / 3:
        return -1 - 1 / (1 + gain)
    if size < _SMALL_STEP and size <= _CLEAR_OF_NOISE * noise:
        return -3 + size
    evidence = gain / (1 + _STICKINESS_DISCOUNT * fit.stickiness) - _SHORT_RUN_EVIDENCE / shortest
    if evidence < _OVERWHELMING and not _ranks_differ(np.sign(rise) * near, is_after):
        evidence = min(evidence, 0)
    return max(evidence / _EVIDENCE, -0.99)


def _size_unless_drift(near: Floats, is_after: np.ndarray, typical: np.ndarray) -> float | None:
    """The step's size among the typical points, or None if a slope explains them better."""
    values, sides, places = near[typical], is_after[typical], np.flatnonzero(typical)
    if sides.all() or not sides.any():
        return 0.0
    step, slope = sides - sides.mean(), places - places.mean()
    values = values - values.mean()
    if (slope @ values) ** 2 / (slope @ slope) > (step @ values) ** 2 / (step @ step):
        return None
    return float(abs(step @ values) / (step @ step))


def _ranks_differ(near: Floats, is_after: np.ndarray) -> bool:
    """Whether the later points are higher: all of them, or enough for a rank-sum test."""
    signs = np.sign(near[is_after][:, None] - near[~is_after])
    spread = (signs.size * (len(near) + 1) / 3) ** 0.5
    return bool(signs.sum() >= min(signs.size, _RANK_Z * spread))


def _locate(fit: Fit, start: int, cut: int, end: int) -> tuple[int, int, int]:
    """The likeliest place for a cut between its neighbours, and a 90% range."""
    old, new, _ = _two_levels(fit, start, cut, end)
    first, last = start + MIN_RUN, end - MIN_RUN
    log_odds = fit.totals[old, first : last + 1] - fit.totals[new, first : last + 1]
    chance = np.exp(_LOCATION_TEMPER * (log_odds - log_odds.max()))
    chance /= chance.sum()
    # Prefer a place whose neighbours are likely too: a near miss still guides a bisection.
    best = int(np.convolve(chance, [1, 1, 1.3, 1, 1])[2:-2].argmax())
    if chance.max() > 0.6:
        best = int(chance.argmax())
    low, high = np.searchsorted(chance.cumsum(), [0.05, 0.95]).tolist()
    return first + best, first + min(low, best), first + max(high, best)
