"""Recorded calls as a race's cases."""

from collections.abc import Mapping
from functools import partial

from torch import nn

from fused.errors import UsageError
from fused.graph.callables.passing import passing
from fused.harness.racing.definition import Contender, RaceCase
from fused.harness.recording.calls import Calls, RecordedCall


def cases_of(calls: Calls, contenders: Mapping[str, Contender]) -> list[RaceCase]:
    if not isinstance(calls, Calls) or not calls:
        raise UsageError(f"race: calls is what fused.record_calls returns, not {calls!r:.60}")
    if not (calls := calls.repeatable()):
        raise UsageError(f"race: nothing is left to race. {calls.notes[-1]} Record an op within.")
    for call in calls:  # So that a contender that does not fit is refused before any timing.
        for contender in contenders.values():
            try:
                _adapted(call, contender)
            except UsageError as error:
                raise UsageError(f"race, on {call.name}: {error}") from None
    return [
        RaceCase(
            call.name,
            given=tuple(each.value for each in call.arguments),
            adapt=partial(_adapted, call),
            modes=call.modes.again,
        )
        for call in calls
    ]


def _adapted(call: RecordedCall, contender: Contender) -> Contender:
    """Every side is wrapped, so that all pay for it alike. A class stands for its instance."""
    if isinstance(contender, type) and issubclass(contender, nn.Module):
        if not isinstance(call.module, contender):
            raise UsageError(
                f"{contender.__name__} is a class, and the call is not of one of those"
            )
        return passing(call.module.forward, call.arguments)
    return passing(contender, call.arguments, call.module)
