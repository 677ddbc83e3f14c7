"""A built-in case as a race."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch

from fused import ops
from fused.benchmarks.case import EAGER, FUSED, PreparedStream, UnavailableError
from fused.harness.racing.arguments import Arguments
from fused.harness.racing.definition import Contender, RaceCase
from fused.harness.racing.entrants import Entrant, PreparedRace, build_peers
from fused.harness.racing.kernel_clock import KernelClock
from fused.harness.racing.race import define_race
from fused.harness.racing.running import race_row
from fused.harness.racing.tensors import in_dtype
from fused.harness.traffic import measure_stream
from fused.perf.comparison.model import Check, Peer, Row, Verdict

if TYPE_CHECKING:  # mypy knows that folder only by its name in a checkout.
    from benchmarks.case import Case, Implementation, PreparedCase

_REFERENCE = "the reference"


def race_case(case: Case) -> RaceCase:
    params = {
        "workload": case.workload,
        "shape": case.size,
        "elements": str(math.prod(case.shape)),
        "dtype": case.dtype,
        "mode": case.mode.value,
    }
    return RaceCase(case.name, params | dict(case.parameters))


def case_row(case: Case, device: torch.device, peers: bool, seconds: float) -> Row:
    """An op that would fall back fails the case, as does a wrong result from any but a peer."""
    try:
        prepared = case.prepare(case, device)
        if isinstance(prepared, PreparedStream):
            return measure_stream(case, prepared, peers)
        with ops.require_kernels():
            # Peers first: torch.compile patches torch, after which a model is captured again.
            rivals, absent = build_peers(prepared.peers if peers else {})
            row = race_row(_CaseRace(case, prepared, device, rivals, seconds))
    except UnavailableError as reason:
        return Row(case.name, Verdict.SKIPPED, note=str(reason))
    ours: list[Row | Peer] = [row, *(p for p in row.peers if p.name in prepared.implementations)]
    if wrong := [each.note for each in ours if each.check is Check.DIFFERS]:
        return Row(case.name, Verdict.FAILED, note=wrong[0], check=Check.DIFFERS)
    return replace(row, flops=prepared.flops, peers=(*row.peers, *absent))


class _CaseRace(PreparedRace):
    """Its contenders come with their arguments bound, and may be timed against a floor."""

    def __init__(
        self,
        case: Case,
        prepared: PreparedCase,
        device: torch.device,
        peers: Mapping[str, Implementation],
        seconds: float,
    ) -> None:
        names = dict.fromkeys((case.baseline, FUSED, *prepared.implementations))
        self._sides = {name: prepared.implementations[name]() for name in names}
        calls = {name: side.call for name, side in self._sides.items()}
        definition = define_race("case", calls, seconds=seconds).definition
        super().__init__(definition, RaceCase(backward=prepared.backward))
        self.arguments = Arguments(prepared.arguments, prepared.new_values, are_bound=True)
        self.stages, self.bytes_moved = prepared.stages, prepared.bytes_moved
        if case.baseline != EAGER:  # It may be our own code, or compute nothing.
            self.judge = _REFERENCE
            self.base = partial(_expected_in, getattr(torch, case.dtype), prepared.expected)
        self._sides |= peers
        self.own_peers = {name: partial(self.bind, name, each.call) for name, each in peers.items()}
        if device.type != "cpu":
            self.kernel_clock = KernelClock(prepared.is_model)

    def bind(self, name: str, function: Contender) -> Entrant:
        entrant = super().bind(name, function)
        if side := self._sides.get(name):
            return Entrant(entrant.call, side.turn, False, side.outputs, side.held_bytes)
        return entrant


def _expected_in(dtype: torch.dtype, expected: Callable[[], object]) -> object:
    """The limits on a result's error are those of the judge's type."""
    return in_dtype(expected(), dtype)
