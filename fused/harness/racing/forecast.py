"""What a recorded run would gain from the challenger."""

from dataclasses import replace

from fused.harness.racing.definition import Definition
from fused.perf.comparison.comparison import Comparison
from fused.perf.comparison.model import Forecast, Row

_BACKWARD_LEFT_OUT = (
    "The run also took gradients through these calls, which are not in their share; "
    "pass backward=True to count them."
)
_ROUGH = (
    "Calls took far longer in the run than in the race, as they do with cold caches. The forecast "
    "allows for that only roughly, so time the model itself."
)


def with_forecast(comparison: Comparison, definition: Definition) -> Comparison:
    """The rows are those of the calls, and then the same with the backward pass, if it was raced.

    Each call's own time in the run is scaled by its row's ratio. The race's times themselves would
    promise too little, since there everything is in cache.
    """
    if definition.calls is None:
        return comparison
    from fused.harness.racing.cold import ran_cold, ratio_in_the_run  # Only recordings need torch.

    calls = definition.calls.repeatable()
    rows = [
        replace(row, calls=calls[i % len(calls)].count) for i, row in enumerate(comparison.rows)
    ]
    forward, backward = rows[: len(calls)], rows[len(calls) :]
    parts: list[tuple[float, float | None]] = []  # seconds in the run, and what they are scaled by
    is_rough = False
    for i, (call, row) in enumerate(zip(calls, forward, strict=True)):
        seconds, ratio = call.seconds, _ratio(row)
        if ratio is not None and ran_cold(row, seconds / call.count):
            is_rough = True
            ratio = ratio_in_the_run(definition, definition.cases[i], row, seconds / call.count)
        if backward and call.backward_count:
            # Only the forward pass was timed in the run, so the race tells what the rest adds.
            both, differentiated = backward[i], seconds * min(call.backward_count / call.count, 1)
            longer = both.base.value / row.base.value if both.base and row.base else 1
            parts.append((differentiated * longer, _ratio(both)))
            seconds -= differentiated
        parts.append((seconds, ratio))
    within = sum(seconds for seconds, _ in parts) + calls.other_seconds
    run_seconds = max(calls.run_seconds, within)
    changes = [seconds * (ratio - 1) for seconds, ratio in parts if ratio is not None]
    gain = run_seconds / (run_seconds + sum(changes)) if len(changes) == len(parts) else None
    notes = [*comparison.notes, *calls.notes]
    if not backward and any(call.backward_count for call in calls):
        notes.append(_BACKWARD_LEFT_OUT)
    if gain and is_rough:
        notes.append(_ROUGH)
    forecast = Forecast(calls.of, run_seconds, within / run_seconds, gain)
    return replace(comparison, rows=tuple(rows), notes=tuple(notes), forecast=forecast)


def _ratio(row: Row) -> float | None:
    return row.ratio.estimate if row.ratio and not row.differs else None
