"""Find the steps in one history. This is mathematics only; `attribution` holds the policy."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import expm1, hypot, inf

import numpy as np
from numpy.typing import NDArray

from fused.errors import UsageError
from fused.perf.regressions.levels import MIN_RUN, Fit, Floats, fit_levels
from fused.perf.regressions.obvious import crisp_steps, obvious_steps
from fused.perf.regressions.robust import scatter
from fused.perf.regressions.runner_mix import keeps_an_edge, matches_better_unmoved, strays_among

# A long history is fitted in overlapping blocks, because its noise changes over the years.
_BLOCK, _OVERLAP = 240, 60
# Points on each side of a step that say how large it is.
SIDE = 40
# Machines wander by this much, so a smaller step counts only if it dwarfs the noise.
SMALL_STEP, _CLEAR_OF_NOISE = 0.025, 8
# Log-likelihood that a step needs. Bursts of noise pass for short runs, so those need more.
_EVIDENCE, _SHORT_RUN_EVIDENCE = 8.0, 20.0
_STICKINESS_DISCOUNT = 6.0
# Short of overwhelming evidence, the ranks on the two sides must differ too.
_RANK_Z, _OVERWHELMING = 2.6, 25.0
_CROWDING, _STRONG = 1.0, 5.0
_SLOPE_Z = 3.5
# The learned density is overconfident about where a step lies.
_LOCATION_TEMPER = 0.6
# The evidence that an obvious step is given.
OBVIOUS = 10.0
# A step that gains just the least evidence on average is missed more often than not.
_MARGIN = 2.0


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
class Cut:
    index: int
    earliest: int
    latest: int
    evidence: float
    error: float = 0.0  # of its relative size, beyond what the points themselves show

    def among(self, positions: NDArray[np.intp]) -> "Cut":
        """The same cut, in a series of just these positions."""
        places = positions.searchsorted([self.index, self.earliest, self.latest])
        index, earliest, latest = places.clip(max=len(positions) - 1).tolist()
        return Cut(index, earliest, latest, self.evidence, self.error)

    def back_from(self, positions: NDArray[np.intp]) -> "Cut":
        index, earliest, latest = positions[[self.index, self.earliest, self.latest]].tolist()
        return Cut(index, earliest, latest, self.evidence, self.error)


def change_points(values: Iterable[float | None]) -> list[int]:
    """The index of the first point after each lasting change of level.

    Outliers, gradual drift and switching between runners of different speeds are not changes. A
    level has to last for three points.

    Args:
        values: A history. None, NaN and infinities are gaps, which keep their place and are
            otherwise ignored.

    Example:
        >>> fused.perf.change_points([10, 10, 10, 10, None, 12, 12, 30, 12, 12])
        [5]
    """
    return [cut.index for cut in find_cuts(_as_series(values))]


def find_cuts(series: Floats, known: Sequence[Cut] = ()) -> list[Cut]:
    """Where the steps lie. Those `known` from other evidence stand in for any found near them."""
    present = np.flatnonzero(np.isfinite(series))
    points = series[present]
    if len(points) < 2 * MIN_RUN or points.min() == points.max():
        return []
    if points.min() > 0:
        y = np.log(points)
    else:
        y = np.arcsinh(4 * points / np.median(np.abs(points[points != 0])))
    given = [Cut(index, index, index, OBVIOUS) for index in obvious_steps(y) if points.min() > 0]
    given += sorted((cut.among(present) for cut in known), key=lambda cut: -cut.evidence)
    given = [cut for cut in given if MIN_RUN <= cut.index <= len(y) - MIN_RUN]
    cuts: list[Cut] = []
    for cut in given:
        if all(abs(cut.index - other.index) >= MIN_RUN for other in cuts):
            cuts.append(cut)
    given = list(cuts)
    for cut in _fitted_cuts(y):
        first, last = min(cut.earliest, cut.index - 2), max(cut.latest, cut.index + 2)
        if not any(first <= other.index <= last for other in given):
            cuts.append(cut)
    return [cut.back_from(present) for cut in sorted(cuts, key=lambda cut: cut.index)]


def new_levels(
    series: Floats, known: Sequence[Cut] = (), margin: float = 1, speeds: Floats | float = 0
) -> list[Cut]:
    """The cuts, less those at which only the share of fast runs has changed.

    `speeds` is what was taken out of the logarithms of the series.
    """
    cuts = find_cuts(series, known)
    certain = {cut.index for cut in known}
    y = np.log(series) if np.nanmin(series, initial=inf) > 0 else series
    strays = strays_among(y, y + speeds, [cut.index for cut in cuts])
    cuts = [cut for cut in cuts if cut.index not in strays]
    edges = [0, *(cut.index for cut in cuts), len(series)]
    kept = []
    for start, cut, end in zip(edges, cuts, edges[2:], strict=False):
        near = sides_of(y, start, cut.index, end)
        past_neighbours = sides_of(y, 0, cut.index, len(series))
        is_certain = cut.index in certain or cut.evidence == OBVIOUS
        if is_certain or not (
            matches_better_unmoved(*near, *past_neighbours, margin) or keeps_an_edge(*near)
        ):
            kept.append(cut)
    return kept


def find_steps(
    values: Iterable[float | None],
    known: Sequence[Cut] = (),
    versions: NDArray[np.intp] | None = None,
    speeds: Floats | float = 0,
) -> list[Step]:
    """The steps to a new level, each with how sure it is, and its size within one version."""
    series = _as_series(values)
    present = np.flatnonzero(series > 0)
    crisp = present[crisp_steps(np.log(series[present]))].tolist()
    known = [*known, *(Cut(index, index, index, OBVIOUS) for index in crisp)]
    cuts = new_levels(series, known, speeds=speeds)
    edges = [0, *(cut.index for cut in cuts), len(series)]
    steps = []
    for start, cut, end in zip(edges, cuts, edges[2:], strict=False):
        left, right = sides_of(series, start, cut.index, end)
        if versions is not None:
            alike = np.where(versions == versions[cut.index], series, np.nan)
            like_left, right = sides_of(alike, start, cut.index, end)
            left = like_left if len(like_left) else left
        before, after, low, high = shift(left, right)
        # The plain median is what a chart shows, so it is used unless it lies in another band.
        after = middle if low <= (middle := _median(right)) <= high else after
        if slack := 1.96 * cut.error * after:
            low, high = after - hypot(after - low, slack), after + hypot(high - after, slack)
        where = cut.index, cut.earliest, cut.latest
        steps.append(Step(*where, before, after, low, high, cut.evidence))
    return steps


def smallest_step(series: Floats) -> float:
    """The step, as a fraction, that would be found about four times in five in mid-history."""
    points = series[np.isfinite(series)]
    if len(points) < 2 * MIN_RUN:
        return inf
    scale = np.median(np.abs(points))
    y = np.log(points) if points.min() > 0 else points / (scale or 1)
    if np.mean(np.diff(y) == 0) > 2 / 3:
        return 0.0
    noise, side = float(scatter(y, 0.6)), min(len(points) // 2, SIDE)
    gain = (_EVIDENCE + _SHORT_RUN_EVIDENCE / side) * _MARGIN
    size = max(noise * (4 * gain / side) ** 0.5, min(SMALL_STEP, _CLEAR_OF_NOISE * noise))
    return expm1(min(size, 700))


def sides_of(values: Floats, start: int, cut: int, end: int) -> tuple[Floats, Floats]:
    """The finite values nearest to a cut on each side, as far as the neighbouring cuts."""
    left, right = values[start:cut], values[cut:end]
    return left[np.isfinite(left)][-SIDE:], right[np.isfinite(right)][:SIDE]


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


def _fitted_cuts(y: Floats) -> list[Cut]:
    blocks = max(1, round((len(y) - _OVERLAP) / (_BLOCK - _OVERLAP)))
    cuts: list[Cut] = []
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


def _cuts_in_block(y: Floats, offset: int) -> list[Cut]:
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
        cuts.append(Cut(offset + edges[i + 1], offset + earliest, offset + latest, score))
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
    near = y[max(start, cut - SIDE) : min(end, cut + SIDE)]
    is_after = np.arange(len(near)) >= min(cut - start, SIDE)
    rise = fit.levels[new] - fit.levels[old]
    residuals = near - np.where(is_after, fit.levels[new], fit.levels[old])
    typical = np.abs(residuals) < max(3 * fit.width, abs(rise) / 2)
    size = _size_unless_drift(near, is_after, typical)
    # On a smooth curve, no single move comes near the distance between the levels.
    if size is None or np.abs(np.diff(y[cut - MIN_RUN : cut + MIN_RUN])).max() < size / 3:
        return -1 - 1 / (1 + gain)
    if size < SMALL_STEP and size <= _CLEAR_OF_NOISE * noise:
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
