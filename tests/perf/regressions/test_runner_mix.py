import numpy as np
import pytest

from fused.perf.regressions.runner_mix import keeps_an_edge


def runs(fast_share, seed):
    """Log times from one tight band of slow runners, and fast ones of many kinds."""
    rng = np.random.default_rng(seed)
    fast = rng.permutation(40) < 40 * fast_share
    return rng.normal(0, 0.01, 40) - fast * rng.uniform(0.15, 0.4, 40)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_new_share_of_fast_runners_usually_leaves_an_edge_in_place(sign):
    kept = [keeps_an_edge(sign * runs(0.7, s), sign * runs(0.2, s + 20)) for s in range(20)]
    assert sum(kept) >= 14


@pytest.mark.parametrize("shares", [(0.2, 0.2), (0.6, 0.6), (0.6, 0.2)])
def test_a_step_moves_the_edge_whatever_the_share_does(shares):
    before, after = shares
    assert not any(keeps_an_edge(runs(before, s), runs(after, s + 20) + 0.1) for s in range(20))


def test_a_band_that_was_never_seen_before_is_news():
    assert not keeps_an_edge(runs(0, 0), runs(0.7, 1))
