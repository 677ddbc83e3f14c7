"""Times a stream of requests, each of which every side sees once."""

from __future__ import annotations

import functools
import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from fused.benchmarks.case import FUSED, UnavailableError
from fused.benchmarks.check import (
    PEER_TOLERANCE,
    TOLERANCE,
    WrongOutputError,
    check_outputs,
    distance,
)
from fused.errors import summary
from fused.perf.comparison.model import Peer, Row
from fused.perf.comparison.rows import paired_row
from fused.text.units import format_value

if TYPE_CHECKING:
    from benchmarks.case import Case, Implementation, PreparedStream

_STRETCHES = 10
# Where a model magnifies rounding, either side may be the luckier by far on one request. So their
# worst distances from float64, over the requests on which they differ, are compared.
_TIMES_EAGERS_ERROR = 3


def measure_stream(case: Case, stream: PreparedStream, peers: bool) -> Row:
    """The row's times are means over stretches of the stream, so that slow requests count."""
    ready = {name: build() for name, build in stream.implementations.items()}
    expected = [_answer(ready[case.baseline], request)[1] for request in stream.warm_up]

    def warmed(implementation: Implementation) -> Implementation:
        for request, wanted in zip(stream.warm_up, expected, strict=True):
            check_outputs(_answer(implementation, request)[1], wanted, case.dtype, PEER_TOLERANCE)
        return implementation

    warmed(ready[FUSED])
    absent = []
    for name, build in stream.peers.items() if peers else ():
        try:
            ready[name] = warmed(build())
        except (UnavailableError, WrongOutputError) as reason:
            absent.append(Peer(name, note=f"{name}: {reason}"))
        except Exception as error:
            absent.append(Peer(name, note=f"{name}: {summary(error)}"))
    exact = stream.exact and functools.cache(stream.exact)
    worst = {FUSED: 0.0, case.baseline: 0.0}

    def check(request: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        ours, baseline = outputs[FUSED], outputs[case.baseline]
        try:
            check_outputs(ours, baseline, case.dtype)
        except WrongOutputError:
            if exact is None:
                raise
            check_outputs(ours, baseline, case.dtype, PEER_TOLERANCE)
            wanted = _answer(exact(), request)[1]
            worst.update(
                {name: max(worst[name], distance(outputs[name], wanted)) for name in worst}
            )

    times = _in_turns(ready, stream.requests, check)
    errors = "furthest from float64: " + ", ".join(f"{n} {e:.1e}" for n, e in worst.items())
    if worst[FUSED] > max(TOLERANCE[case.dtype], _TIMES_EAGERS_ERROR * worst[case.baseline]):
        raise WrongOutputError(errors)
    means = {
        name: [[float(part.mean())] for part in np.array_split(each, min(_STRETCHES, len(each)))]
        for name, each in times.items()
    }
    row = paired_row(case.name, means, base=case.baseline, head=FUSED)
    note = "; ".join(_describe(name, each) for name, each in times.items())
    note += f"; {errors}" if worst[FUSED] else ""
    note = f"the cells are means a request; median, p99 and total: {note}"
    return replace(row, peers=(*row.peers, *absent), note=note)


def _answer(implementation: Implementation, request: Mapping[str, Any]) -> tuple[float, Any]:
    with implementation.turn():
        started = time.perf_counter()
        result = implementation.call(**request)
        seconds = time.perf_counter() - started
    assert implementation.outputs is not None
    return seconds, implementation.outputs(result)


def _in_turns(
    ready: Mapping[str, Implementation],
    requests: Sequence[Mapping[str, Any]],
    check: Callable[[Mapping[str, Any], Mapping[str, Any]], None],
) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in ready}
    order = random.Random(0)
    for request in requests:
        outputs = {}
        for name in order.sample(list(ready), len(ready)):
            seconds, outputs[name] = _answer(ready[name], request)
            times[name].append(seconds)
        check(request, outputs)
    return times


def _describe(name: str, times: Sequence[float]) -> str:
    figures = (*np.percentile(times, [50, 99]), sum(times))
    return f"{name} " + ", ".join(format_value(float(figure), "seconds") for figure in figures)
