"""Tells a new level from a new share of fast runners, in the log values of one history.

A step moves every value alike. When only the share changes, the bands stay where they were.
"""

import numpy as np

from fused.perf.regressions.levels import Floats

# The quantile of a side's edge, and the one beyond which its values are strays.
_EDGE, _OUTERMOST = 0.9, 0.95
# An edge has stayed if it made under this much of the move, and lags by this many deviations.
_EDGE_MOVE, _Z = 0.6, 2.5
# It has not if this share of the other side lies beyond it.
_BEYOND = 0.25
_TOP_SHARES = np.array([0.1, 0.2])


def matches_better_unmoved(
    left: Floats, right: Floats, earlier: Floats, later: Floats, margin: float
) -> bool:
    """Whether no step brings the two sides closer, by more than `margin`, than they already are.

    `earlier` and `later` reach past the neighbouring steps.
    """
    rises = 0, right.mean() - left.mean(), np.median(right) - np.median(left), _rise(left, right)
    unmoved, *moved = (
        _distance(right - rise, earlier) + _distance(left + rise, later) for rise in rises
    )
    return unmoved < margin * min(moved)


def keeps_an_edge(left: Floats, right: Floats) -> bool:
    """Whether the slowest or the fastest values stayed behind while the bulk moved."""
    rise = _rise(left, right)
    low, high = (left, right) if rise > 0 else (right, left)
    return _shares_top(low, high, abs(rise)) or _shares_top(-high, -low, abs(rise))


def _shares_top(low: Floats, high: Floats, rise: float) -> bool:
    # Values where none lay before are news, whatever the other edge did.
    if high.min() > np.median(low) or np.mean(high > np.quantile(low, _OUTERMOST)) > _BEYOND:
        return False
    if np.quantile(high, _EDGE) - np.quantile(low, _EDGE) >= _EDGE_MOVE * rise:
        return False
    # Once a true step is allowed for, the two sides have equal shares of the top values.
    aligned = np.concatenate([low + rise, high])
    on_top = np.sum(low[:, None] + rise > np.quantile(aligned, 1 - _TOP_SHARES), axis=0)
    variance = _TOP_SHARES * (1 - _TOP_SHARES) * len(low) * len(high) / len(aligned)
    return bool(np.any(on_top - _TOP_SHARES * len(low) > _Z * variance**0.5))


def _rise(left: Floats, right: Floats) -> float:
    return float(np.median(right[:, None] - left))


def _distance(points: Floats, others: Floats) -> float:
    """The mean distance to the nearest of the others, strays aside."""
    nearest = np.sort(np.abs(points[:, None] - others).min(axis=1))
    return float(nearest[: len(nearest) - len(nearest) // 10].mean())
