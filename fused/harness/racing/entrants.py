"""One case of a race with its inputs made: the calls to time, and the check of their results."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from fused.harness.racing.definition import Contender, Definition, RaceCase
from fused.harness.racing.results import (
    IncomparableError,
    Outcome,
    Parts,
    compare_results,
    is_tensor,
    parts_of,
)
from fused.perf.comparison.model import Check


@dataclass(frozen=True)
class Entrant:
    call: Callable[[], Any]
    turn: Callable[[], AbstractContextManager[object]] = nullcontext


class PreparedRace:
    """`tensors` is imported where it is used, since a race without torch must not load it."""

    def __init__(self, definition: Definition, case: RaceCase) -> None:
        self.definition, self.case = definition, case
        self.arguments = definition.arguments(case)
        self.contenders = definition.contenders
        self.writers: list[str] = []  # who changed the inputs
        self._returned: dict[str, object] = {}
        if case.dtype is not None:
            from fused.harness.racing.tensors import in_dtype

            self.arguments = in_dtype(self.arguments, case.dtype)
            self.contenders = {name: in_dtype(f, case.dtype) for name, f in self.contenders.items()}
        self.base = self.contenders[definition.base]

    def bind(self, name: str, function: Contender, arguments: Sequence[Any] = ()) -> Entrant:
        arguments = arguments or self.arguments
        if self.case.backward:
            from fused.harness.racing.tensors import with_backward

            return Entrant(with_backward(name, function, arguments))
        return Entrant(partial(function, *arguments) if arguments else function)

    def check(self, name: str, entrant: Entrant, is_flat: bool = False) -> Outcome:
        """It agrees if it is close to the base, or to the base in float64.

        `is_flat` is for one that returns a list, whatever the base's result is nested in.
        """
        base, tolerance = self.definition.base, self.definition.tolerance
        if isinstance(wanted := self._wanted, str):
            entrant.call()
            return Outcome(Check.UNCHECKED, f"{base} returns {wanted}")
        if isinstance(got := self._result(name, entrant), str):
            return Outcome(Check.UNCHECKED, f"{name} returns {got}")
        if is_flat and len(got) == len(wanted):
            got = dict(zip(wanted, got.values(), strict=True))
        outcome = compare_results(got, wanted, tolerance)
        if outcome.check is Check.UNCHECKED:
            return Outcome(Check.UNCHECKED, f"{name} against {base}: {outcome.why}")
        if outcome.check is Check.AGREES:
            if self._shares_a_buffer(name):
                return Outcome(Check.UNCHECKED, f"{name} and {base} return the same buffer")
            return outcome
        if not self._repeats:
            return Outcome(Check.UNCHECKED, f"{base} gives another result on every call")
        exact = self._in_float64
        if exact and compare_results(got, wanted, tolerance, exact).check is Check.AGREES:
            return Outcome(Check.AGREES)
        return Outcome(Check.DIFFERS, f"{name}'s {outcome.why}")

    def _shares_a_buffer(self, name: str) -> bool:
        """Then one that wrote nothing would pass. An argument is safe, since it is put back."""
        theirs = self._returned[self.definition.base]
        mine = self._returned[name]
        is_buffer = is_tensor(mine) or isinstance(mine, np.ndarray)
        return is_buffer and mine is theirs and not any(mine is each for each in self.arguments)

    @cached_property
    def _wanted(self) -> Parts | str:
        return self._result(self.definition.base, self.bind(self.definition.base, self.base))

    @cached_property
    def _repeats(self) -> bool:
        again = self._result(self.definition.base, self.bind(self.definition.base, self.base))
        assert not isinstance(self._wanted, str)
        if isinstance(again, str):
            return False
        return compare_results(again, self._wanted, None).check is Check.AGREES

    @cached_property
    def _in_float64(self) -> Parts | None:
        if not any(map(is_tensor, self.arguments)):
            return None
        from fused.harness.racing.tensors import in_dtype

        try:
            base, wide = (
                in_dtype(each, sys.modules["torch"].float64) for each in (self.base, self.arguments)
            )
            exact = self._result(self.definition.base, self.bind("", base, wide))
        except Exception:  # Many a base has no float64 form, and then its own result stands.
            return None
        return None if isinstance(exact, str) else exact

    def _result(self, name: str, entrant: Entrant) -> Parts | str:
        """Text where it cannot be compared. Every call sees the inputs as they were made."""
        guard: AbstractContextManager[Sequence[object]] = nullcontext(())
        if "torch" in sys.modules:
            from fused.harness.racing import tensors

            guard = tensors.restoring(self.arguments)
        parts: Parts | str
        with guard as changed, entrant.turn():
            result = entrant.call()
            self._returned.setdefault(name, result)
            if self.case.backward:
                shared = tensors.shared_parameters(list(self.contenders.values()))
                result = tensors.labelled_gradients(result, self.arguments, shared)
            try:
                parts = parts_of(result)
            except IncomparableError as reason:
                parts = str(reason)
        if changed and name not in self.writers:
            self.writers.append(name)
        return parts
