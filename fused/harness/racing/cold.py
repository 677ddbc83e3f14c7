"""How two contenders compare where a model's weights have pushed their code out of the caches.

A short call then takes several times as long as in a race, and a kernel behind much Python, as a
custom op is, can win the race and lose in the model.
"""

import statistics

import numpy as np
import torch

from fused.harness.racing.definition import Definition, RaceCase
from fused.harness.racing.entrants import PreparedRace
from fused.measure.timing.timer import wall_clock
from fused.perf.comparison.model import Row

_SWEPT_BYTES, _ROUNDS = 64 << 20, 15
# A longer call hardly notices, and one that was less slowed in the run is as good as warm.
_LONGEST_SECONDS, _SLOWED_BY = 1e-3, 1.5


def ran_cold(row: Row, seconds: float) -> bool:
    """`seconds` is what one call took in the run."""
    # A row has a note if its calls cannot simply be repeated, or were not checked.
    if row.base is None or row.note or torch.cuda.is_initialized():
        return False
    return row.base.value < min(_LONGEST_SECONDS, seconds / _SLOWED_BY)


def ratio_in_the_run(definition: Definition, case: RaceCase, row: Row, seconds: float) -> float:
    """The challenger's time over the base's, with caches so cold that the base takes `seconds`."""
    assert row.base is not None
    assert row.ratio is not None
    base, head = row.base.value, row.base.value * row.ratio.estimate
    cold_base, cold_head = cold_seconds(definition, case)
    coldness = min((seconds - base) / (cold_base - base), 1) if cold_base > base else 0
    return (head + coldness * (cold_head - head)) / (base + coldness * (cold_base - base))


def cold_seconds(definition: Definition, case: RaceCase) -> tuple[float, float]:
    """Of one call of the base and of the challenger, each after reading more than a cache holds."""
    swept, stopwatch = np.ones(_SWEPT_BYTES // 8), wall_clock()
    times: dict[str, list[float]] = {definition.base: [], definition.head: []}
    with case.modes():
        race = PreparedRace(definition, case)
        calls = {name: race.bind(name, race.contenders[name]).call for name in times}
        for _ in range(_ROUNDS):
            for name, call in calls.items():
                swept.sum()
                race.arguments.restore()  # In the run they have just been computed.
                times[name].append(stopwatch(call, 1))
    return statistics.median(times[definition.base]), statistics.median(times[definition.head])
