import gc
from collections import Counter

import pytest

from fused.measure.timing.timer import calls_per_turn, take_turns, time_in_turns
from tests.measure.timing.device import Device


def test_asynchronous_work_is_waited_for():
    device = Device()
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
