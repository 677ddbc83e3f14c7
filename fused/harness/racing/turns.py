"""Times the entrants in turns. It needs no torch."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from fused.harness.racing.entrants import Entrant
from fused.measure.timing.timer import Stopwatch, calls_per_turn, take_turns
from fused.perf.comparison.model import Row

_MIN_ROUNDS = 10
_LOOSE_INTERVAL = 1.25
# A call this long does not notice what ran before it, and is steady enough for fewer rounds.
_SLOW_SECONDS = 0.1
_SECONDS_FOR_ROUNDS, _FEWEST_ROUNDS = 6.0, 3


def time_implementations(
    ready: Mapping[str, Entrant], seconds: float, stopwatch: Stopwatch
) -> dict[str, list[float]]:
    """Seconds per call for each, one value a round. Each must have been called once already."""
    durations: list[float] = []

    def turn_of(implementation: Entrant) -> Callable[[], float]:
        call = implementation.call
        with implementation.turn():
            # The processor's time as well, so that a stall does not pass for a slow call.
            started = time.process_time()
            durations.append(min(stopwatch(call, 1), time.process_time() - started))
            is_slow = durations[-1] > _SLOW_SECONDS
            number = 1 if is_slow else calls_per_turn(lambda number: stopwatch(call, number))

        def turn() -> float:
            with implementation.turn():
                if not is_slow:
                    call()  # Wakes its workers and refills the caches after the others' turns.
                return stopwatch(call, number) / number

        return turn

    turns = {name: turn_of(implementation) for name, implementation in ready.items()}
    affordable = int(_SECONDS_FOR_ROUNDS / max(sum(durations), _SLOW_SECONDS))
    rounds = min(max(affordable, _FEWEST_ROUNDS), _MIN_ROUNDS)
    return take_turns(turns, seconds=seconds, min_rounds=rounds)


def noise_warning(rows: Sequence[Row]) -> Iterator[str]:
    ratios = [row.ratio for row in rows if row.ratio]
    loose = sum((ratio.high or math.inf) > _LOOSE_INTERVAL * ratio.estimate for ratio in ratios)
    if 3 * loose > len(ratios):
        yield (
            f"{loose} of {len(ratios)} speed-ups are uncertain by over {_LOOSE_INTERVAL - 1:.0%}, "
            "so the machine may be busy: stop other work, or time for longer."
        )
