"""How much each function or op changed, and which changes are more than noise.

As for a verdict, a replicate's rounds are reduced to one number, and the interval is over those.
"""

import math
import statistics
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from fused.perf.comparison.paired import mean_interval
from fused.perf.profiles.samples import Cost

Key = TypeVar("Key", bound=Hashable)
Rounds = Sequence[Sequence[Mapping[Key, Cost]]]

# Of naming anything among the functions, and again among the ops, where nothing changed.
_ALPHA = 0.025
# To be named, a change is this much of the case, and this much of the whole change.
_LEAST_OF_CASE, _LEAST_OF_CHANGE = 0.01, 0.05
_NOTHING = Cost(0, 0)


@dataclass(frozen=True)
class Difference(Generic[Key]):
    key: Key
    base: Cost
    head: Cost
    low: float | None
    high: float | None
    stands_out: bool

    @property
    def change(self) -> float:
        return self.head.amount - self.base.amount


def differences(
    base: Rounds[Key], head: Rounds[Key], total: float | None, known: float = 0
) -> list[Difference[Key]]:
    """The largest first. Given a `total`, amounts are scaled so that the base's add up to it.

    That is done for each replicate, which takes out the machine's speed at the time.
    `known` is a change of the whole that a verdict has shown, or 0.
    """
    pairs = [(old, new) for old, new in zip(base, head, strict=True) if old and new]
    keys = list(dict.fromkeys(k for pair in pairs for side in pair for r in side for k in r))
    if not keys:
        return []
    # Each is by round, key and field of a Cost.
    tables = [(_table(old, keys), _table(new, keys)) for old, new in pairs]
    # Medians, since an interruption lands in one function of one round.
    usual = np.array([np.median(old[:, :, 0], axis=0) for old, _ in tables])
    changes = np.array([np.median(new[:, :, 0] - old[:, :, 0], axis=0) for old, new in tables])
    if total is not None:
        sums = usual.sum(axis=1, keepdims=True)
        scales = np.divide(total, sums, out=np.ones_like(sums), where=sums > 0)
        usual, changes = usual * scales, changes * scales
    olds, news = (np.concatenate(side) for side in zip(*tables, strict=True))
    before, after = np.median(olds, axis=0), np.median(news, axis=0)
    before[:, 0] = usual.mean(axis=0)
    change = changes.mean(axis=0)
    after[:, 0] = np.where(news[:, :, 1].any(axis=0), np.maximum(before[:, 0] + change, 0), 0)
    least = max(_LEAST_OF_CASE * before[:, 0].sum(), _LEAST_OF_CHANGE * abs(change.sum()))
    alpha = _ALPHA / max((np.maximum(before[:, 0], after[:, 0]) >= least).sum(), 1)
    # Calls that differ in every round are no accident, however noisy their times.
    more = news[:, :, 1].min(axis=0) > olds[:, :, 1].max(axis=0)
    fewer = news[:, :, 1].max(axis=0) < olds[:, :, 1].min(axis=0)
    # Nor is most of a known change in every replicate, however few those are.
    is_most = (changes * known >= known**2 / 2).all(axis=0) & bool(known)
    found = []
    for i, key in enumerate(keys):
        mean, half = mean_interval(changes[:, i].tolist(), alpha)
        is_sure = (
            abs(mean) > half or is_most[i] or (more[i] and mean > 0) or (fewer[i] and mean < 0)
        )
        low, high = (mean - half, mean + half) if math.isfinite(half) else (None, None)
        costs = Cost(*before[i].tolist()), Cost(*after[i].tolist())
        found.append(Difference(key, *costs, low, high, bool(is_sure and abs(mean) > least)))
    return sorted(found, key=lambda each: -abs(each.change))


def typical_total(rounds: Rounds[Key]) -> float:
    every = [r for each in rounds for r in each]
    keys = {key for r in every for key in r}
    return sum(statistics.median(r.get(key, _NOTHING).amount for r in every) for key in keys)


def _table(rounds: Sequence[Mapping[Key, Cost]], keys: Sequence[Key]) -> np.ndarray:
    return np.array([[each.get(key, _NOTHING) for key in keys] for each in rounds], dtype=float)
