"""Times a stream of requests, each of which every side sees once."""

from __future__ import annotations

import functools
import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from fused.benchmarks.case import FUSED
from fused.benchmarks.check import (
    PEER_TOLERANCE,
    TOLERANCE,
    WrongOutputError,
    check_outputs,
    distance,
)
from fused.harness.racing.entrants import build_peers
from fused.perf.comparison.model import Row
from fused.perf.comparison.rows import paired_row
from fused.text.units import format_value

if TYPE_CHECKING:
    from benchmarks.case import Builder, Case, Implementation, PreparedStream

_STRETCHES = 10
# A model may magnify rounding errors on a request, and then any one run may be lucky. So ours is
# held to the worst of several runs of the baseline, each with other rounding errors.
_DRAWS, _TIMES_THE_WORST_DRAW = 16, 2


def measure_stream(case: Case, stream: PreparedStream, peers: bool) -> Row:
    """The row's times are means over stretches of the stream, so that slow requests count."""
    baseline = stream.implementations[case.baseline]()
    expected = [_answer(baseline, request)[1] for request in stream.warm_up]
    check = _Check(case, stream)

    def warmed(build: Builder) -> Implementation:
        peer = build()
        for request, wanted in zip(stream.warm_up, expected, strict=True):
            check_outputs(_answer(peer, request)[1], wanted, case.dtype, PEER_TOLERANCE)
        return peer

    builders = {name: functools.partial(warmed, build) for name, build in stream.peers.items()}
    rivals, absent = build_peers(builders if peers else {})  # Before ours, as in `case_row`.
    ready = {
        name: baseline if name == case.baseline else build()
        for name, build in stream.implementations.items()
    }
    for request, wanted in zip(stream.warm_up, expected, strict=True):
        check(request, {FUSED: _answer(ready[FUSED], request)[1], case.baseline: wanted})
    times = times_in_turns(ready | rivals, stream.requests, check)
    row = paired_row(case.name, means_of(times), base=case.baseline, head=FUSED)
    note = describe(times)
    note += f"; at worst, {check.describe(*max(check.settled))}" if check.settled else ""
    return replace(row, peers=(*row.peers, *absent), note=note)


class _Check:
    """Ours agrees with the baseline, or is as near to float64 as rounding leaves the baseline."""

    def __init__(self, case: Case, stream: PreparedStream) -> None:
        self._case = case
        self._exact = stream.exact and functools.cache(stream.exact)
        self._rounded_anew = stream.rounded_anew and functools.cache(stream.rounded_anew)
        self.settled: list[tuple[float, float]] = []  # our error, and the baseline's worst

    def __call__(self, request: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        ours, baseline, dtype = outputs[FUSED], outputs[self._case.baseline], self._case.dtype
        try:
            check_outputs(ours, baseline, dtype)
        except WrongOutputError:
            if self._exact is None or self._rounded_anew is None:
                raise
            check_outputs(ours, baseline, dtype, PEER_TOLERANCE)
            wanted = _answer(self._exact(), request)[1]
            draws = [baseline, *(_answer(self._rounded_anew(), request)[1] for _ in range(_DRAWS))]
            error, worst = distance(ours, wanted), max(distance(draw, wanted) for draw in draws)
            if error > max(TOLERANCE[dtype], _TIMES_THE_WORST_DRAW * worst):
                raise WrongOutputError(self.describe(error, worst)) from None
            self.settled.append((error, worst))

    def describe(self, error: float, worst: float) -> str:
        return (
            f"{FUSED} is {error:.1e} from float64 on a request where rounding takes "
            f"{self._case.baseline} up to {worst:.1e}"
        )


def _answer(implementation: Implementation, request: Mapping[str, Any]) -> tuple[float, Any]:
    with implementation.turn():
        started = time.perf_counter()
        result = implementation.call(**request)
        seconds = time.perf_counter() - started
    assert implementation.outputs is not None
    return seconds, implementation.outputs(result)


def times_in_turns(
    ready: Mapping[str, Implementation],
    requests: Sequence[Mapping[str, Any]],
    check: Callable[[Mapping[str, Any], Mapping[str, Any]], None] | None = None,
) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in ready}
    order = random.Random(0)
    for request in requests:
        outputs = {}
        for name in order.sample(list(ready), len(ready)):
            seconds, outputs[name] = _answer(ready[name], request)
            times[name].append(seconds)
        if check:
            check(request, outputs)
    return times


def means_of(times: Mapping[str, Sequence[float]]) -> dict[str, list[list[float]]]:
    return {
        name: [[float(part.mean())] for part in np.array_split(each, min(_STRETCHES, len(each)))]
        for name, each in times.items()
    }


def describe(times: Mapping[str, Sequence[float]]) -> str:
    sides = "; ".join(_describe(name, each) for name, each in times.items())
    return f"the cells are means a request; median, p99 and total: {sides}"


def _describe(name: str, times: Sequence[float]) -> str:
    figures = (*np.percentile(times, [50, 99]), sum(times))
    return f"{name} " + ", ".join(format_value(float(figure), "seconds") for figure in figures)
