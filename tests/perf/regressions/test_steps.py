import itertools

import numpy as np
import pandas as pd
import pytest

from fused.errors import UsageError
from fused.perf import change_points
from fused.perf.regressions.levels import best_partition
from fused.perf.regressions.steps import find_steps
from tests.perf.samples import noisy


def two_speeds(rng, length):
    return rng.choice([1, 1.3], length)


def outliers(rng, length):
    factors = np.ones(length)
    factors[rng.choice(np.arange(0, length, 4), 6)] = 3
    return factors


NUISANCES = {
    "none": lambda rng, length: 1,
    "heavy tails": lambda rng, length: np.exp(0.005 * rng.standard_t(2, length)),
    "outliers": outliers,
    "two speeds": two_speeds,
    "drift": lambda rng, length: np.linspace(1, 1.12, length),
    "gaps": lambda rng, length: rng.choice([1, np.nan], length, p=[0.9, 0.1]),
}


@pytest.mark.parametrize("nuisance", NUISANCES)
@pytest.mark.parametrize("steps", [[], [(70, 1.06)], [(50, 5), (110, 0.95)]], ids=len)
def test_finds_the_planted_steps_and_no_others(nuisance, steps):
    right = 0
    for seed in range(20):
        factors = NUISANCES[nuisance](np.random.default_rng(100 + seed), 160)
        found = change_points(np.array(noisy(160, steps, 0.008, seed)) * factors)
        planted = [index for index, _ in steps]
        right += len(found) == len(planted) and np.allclose(found, planted, rtol=0, atol=2)
    # A 5% fall that 12% of drift climbs back over is the known hard case.
    assert right >= (12 if nuisance == "drift" and len(steps) == 2 else 18)


@pytest.mark.parametrize("second", [1.2, 1 / 1.2])
@pytest.mark.parametrize("apart", [3, 4, 6])
def test_two_steps_a_few_commits_apart(apart, second):
    assert change_points(noisy(100, [(50, 1.2), (50 + apart, second)])) == [50, 50 + apart]


@pytest.mark.parametrize("where", [[0], [30], [59], [30, 31], [58, 59]])
def test_outliers_are_no_step_wherever_they_fall(where):
    values = np.array(noisy(60))
    values[where] *= 4
    assert change_points(values) == []


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([], []),
        ([1, 2], []),
        ([None] * 9, []),
        ([7] * 30, []),
        ([1000] * 10 + [1001] * 10, [10]),
        ([0] * 10 + [3] * 10, [10]),
        ([-5.0] * 10 + [5.0] * 10, [10]),
        ([1e-300] * 10 + [1e300] * 10, [10]),
        ([1] * 10 + [None, np.inf, np.nan] + [2] * 10, [13]),
        (pd.Series([1] * 10 + [None] + [2] * 10, range(50, 71), "Int64"), [11]),
        (list(range(1, 200)), []),
        (list(range(100, 300)), []),
        (np.linspace(0, 1, 100), []),
    ],
)
def test_exact_series(values, expected):
    assert change_points(values) == expected


def test_a_long_history_has_each_step_once_wherever_its_blocks_meet():
    planted = list(range(37, 3000, 37))
    steps = [(index, 1.2 ** (-1) ** i) for i, index in enumerate(planted)]
    assert change_points(noisy(3020, steps)) == planted


def test_intervals_cover_the_true_size():
    covered = 0
    for seed in range(100):
        step = max(find_steps(noisy(60, [(30, 1.2)], 0.02, seed)), key=lambda s: s.evidence)
        covered += step.after_low <= 1.2 * step.before <= step.after_high
    assert 88 <= covered < 100


def test_the_partition_is_the_best_of_all():
    rng = np.random.default_rng(0)
    for _ in range(20):
        scores = rng.normal(0, 2, (3, 6))
        totals = np.pad(scores.cumsum(axis=1), ((0, 0), (1, 0))).astype(np.float32)
        cuts, chosen = best_partition(totals, 1.5)

        def worth(path, scores=scores):
            return scores[path, range(6)].sum() - 1.5 * np.count_nonzero(np.diff(path))

        best = max(map(worth, itertools.product(range(3), repeat=6)))
        assert worth(np.repeat(chosen, np.diff(cuts))) == pytest.approx(best, abs=0.02)


@pytest.mark.parametrize("values", [["fast"] * 9, np.ones((9, 2)), 5])
def test_what_is_no_series_is_refused(values):
    with pytest.raises(UsageError, match="a history"):
        change_points(values)
