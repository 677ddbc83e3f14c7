"""A stopwatch for a GPU's kernels alone, with the time to launch them apart."""

from collections.abc import Mapping
from functools import partial

from fused.benchmarks.gpu import GpuStopwatch, current_gpu
from fused.harness.racing.entrants import Entrant
from fused.measure.timing.timer import Call, take_turns


class KernelClock:
    def __init__(self, is_model: bool) -> None:
        """A whole model is as slow as its kernels or as launching them, whichever is slower."""
        self._stopwatch, self._is_model = GpuStopwatch(current_gpu()), is_model

    def __call__(self, call: Call, number: int) -> float:
        """One call stands for all, since each starts from a cold cache."""
        taken = self._stopwatch(call)
        return number * float(max(taken.kernels, taken.launch) if self._is_model else taken.kernels)

    def launches(self, entrants: Mapping[str, Entrant], rounds: int) -> dict[str, list[float]]:
        def launch(entrant: Entrant) -> float:
            with entrant.turn():
                return float(self._stopwatch(entrant.call).launch)

        turns = {f"{name} launch": partial(launch, each) for name, each in entrants.items()}
        return take_turns(turns, seconds=0, min_rounds=rounds)
