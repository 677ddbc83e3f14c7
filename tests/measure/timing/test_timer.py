import gc
from collections import Counter

import pytest

import fused
from fused.errors import UsageError
from fused.measure.timing import race
from fused.measure.timing.magic import race_cell
from fused.measure.timing.timer import calls_per_turn, take_turns, time_in_turns, wall_clock


class Device:
    """A clock that counts queued work only once it has been waited for."""

    now = queued = 0.0

    def launch(self, seconds):
        self.queued += seconds

    def synchronize(self):
        self.now, self.queued = self.now + self.queued, 0.0

    def stopwatch(self, _=None):
        return wall_clock(self.synchronize, lambda: self.now)


@pytest.fixture
def device(monkeypatch):
    device = Device()
    monkeypatch.setattr(race, "wall_clock", device.stopwatch)
    return device


def test_asynchronous_work_is_waited_for(device):
    calls = {"slow": lambda: device.launch(0.01), "quick": lambda: device.launch(1e-5)}
    times = time_in_turns(calls, seconds=0, stopwatch=device.stopwatch())
    assert times["slow"] == pytest.approx([0.01] * 10)
    assert times["quick"] == pytest.approx([1e-5] * 10)
    assert gc.isenabled()


def test_a_slow_first_call_or_an_interruption_does_not_shrink_the_turn():
    delays = iter([5.0, 0.004])
    assert calls_per_turn(lambda number: number * 1e-5 + next(delays, 0), 0.002) == 200


@pytest.mark.parametrize("block", [1, 8])
def test_the_order_is_random_and_balanced(block):
    def order(seed):
        log = []
        turns = {name: lambda name=name: log.append(name) for name in "ab"}
        take_turns(turns, seconds=0, min_rounds=64, block=block, seed=seed)
        return log

    assert Counter(order(0)[::2]) == {"a": 32, "b": 32}
    assert {order(seed)[0] for seed in range(10)} == {"a", "b"}


def test_a_race_sweeps_sizes_with_peers(device):
    def costing(factor):
        return lambda n, unit: device.launch(factor * n * unit)

    contenders = {"old": costing(4), "new": costing(1), "rival": costing(2)}
    comparison = fused.race(contenders, sizes=[1, 8], inputs=lambda n: (n, 1e-4), seconds=0)
    frame = comparison.to_frame()
    assert list(frame["size"]) == ["1", "8"]
    assert list(frame["head"]) == pytest.approx([1e-4, 8e-4])
    assert list(frame["speedup"]) == pytest.approx([4, 4])
    assert list(frame["peer_speedup"]) == pytest.approx([2, 2])
    assert set(frame["verdict"]) == {"faster"}


def test_a_size_that_fails_does_not_cost_the_others(device):
    def work(n):
        device.launch(1 / n)

    comparison = fused.race(work, work, sizes=[1, 0], seconds=0)
    assert [row.verdict for row in comparison.rows] == ["unchanged", "failed"]
    assert comparison.base.label != comparison.head.label


@pytest.mark.parametrize(
    ("contenders", "advice"),
    [((int,), "at least two"), ((int, 3), "lambda"), ((int, lambda: (yield)), "its body")],
)
def test_a_race_refuses_what_it_cannot_time(contenders, advice):
    with pytest.raises(UsageError, match=advice):
        fused.race(*contenders)


def test_the_cell_magic_races_lines(device):
    cell = "# comment\nold: device.launch(3)\n\ndevice.launch([1, 2][0:1][0])"
    comparison = race_cell("0", cell, {"device": device})
    assert (comparison.base.label, comparison.head.label) == ("old", cell.splitlines()[-1])
    assert comparison.rows[0].speedup.estimate == pytest.approx(3)
