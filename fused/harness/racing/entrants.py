"""One case of a race with its inputs made, and the calls to time."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from fused.harness.racing.arguments import Arguments
from fused.harness.racing.definition import Contender, Definition, RaceCase


@dataclass(frozen=True)
class Entrant:
    call: Callable[[], Any]  # a `Backward`, in a row with gradients
    turn: Callable[[], AbstractContextManager[object]] = nullcontext
    is_flat: bool = False  # it returns a list, whatever the base's result is nested in


class PreparedRace:
    """`tensors` is imported where it is used, since a race without torch must not load it."""

    def __init__(
        self, definition: Definition, case: RaceCase, given: tuple[Any, ...] | None = None
    ) -> None:
        """`given` stands in for the case's own inputs."""
        self.definition, self.case = definition, case
        self.arguments = (
            Arguments(self._make(), self._make) if given is None else Arguments(given, None)
        )
        self.contenders = {
            name: case.adapt(self._cast(each)) for name, each in definition.contenders.items()
        }
        self.base = self.contenders[definition.base]
        self._needs_copies = False

    def _make(self) -> tuple[Any, ...]:
        made: tuple[Any, ...] = self._cast(self.definition.arguments(self.case))
        return made

    def _cast(self, value: Any) -> Any:
        if self.case.dtype is None:
            return value
        from fused.harness.racing.tensors import in_dtype

        return in_dtype(value, self.case.dtype)

    def bind(self, name: str, function: Contender) -> Entrant:
        """The base is bound first."""
        if not self.case.backward:
            return Entrant(partial(function, *self.arguments.passed))
        from fused.harness.racing.gradients import Backward
        from fused.harness.racing.tensors import on_copies

        try:
            function = on_copies(function) if self._needs_copies else function
            return Entrant(Backward(name, function, self.arguments.passed))
        except RuntimeError as error:
            is_in_place = "leaf Variable" in str(error) and name == self.definition.base
            if self._needs_copies or not is_in_place:
                raise
        self._needs_copies = True
        return self.bind(name, function)

    def synchronizer(self) -> Callable[[], object] | None:
        """CUDA's waits for every stream of the device."""
        torch = sys.modules.get("torch")
        on_cuda = torch.cuda.synchronize if torch and torch.cuda.is_initialized() else None
        return self.definition.synchronize or on_cuda
