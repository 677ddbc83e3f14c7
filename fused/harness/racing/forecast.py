"""What a recorded run would gain from the challenger."""

from dataclasses import replace

from fused.harness.recording.calls import Calls
from fused.perf.comparison.comparison import Comparison
from fused.perf.comparison.model import Forecast, Row

_BACKWARD_LEFT_OUT = (
    "The run also took gradients through these calls, which are not in their share; "
    "pass backward=True to count them."
)


def with_forecast(comparison: Comparison, calls: Calls) -> Comparison:
    """The rows are those of the calls, and then the same with the backward pass, if it was raced.

    Each call's own time in the run is scaled by its row's ratio. The race's times themselves would
    promise too little, since there the operands are in cache.
    """
    calls = calls.repeatable()
    rows = [
        replace(row, calls=calls[i % len(calls)].count) for i, row in enumerate(comparison.rows)
    ]
    forward, backward = rows[: len(calls)], rows[len(calls) :]
    parts: list[tuple[float, Row]] = []
    for i, (call, row) in enumerate(zip(calls, forward, strict=True)):
        both = backward[i] if backward and call.backward_count else None
        if both and both.base and row.base:
            # Only the forward pass was timed in the run, so the race tells what the rest adds.
            differentiated = call.seconds * min(call.backward_count / call.count, 1)
            parts.append((differentiated * both.base.value / row.base.value, both))
            parts.append((call.seconds - differentiated, row))
        else:
            parts.append((call.seconds, both or row))
    within = sum(seconds for seconds, _ in parts) + calls.other_seconds
    run_seconds = max(calls.run_seconds, within)
    forecast = Forecast(calls.of, run_seconds, within / run_seconds, _gain(parts, run_seconds))
    notes = [*comparison.notes, *calls.notes]
    if not backward and any(call.backward_count for call in calls):
        notes.append(_BACKWARD_LEFT_OUT)
    return replace(comparison, rows=tuple(rows), notes=tuple(notes), forecast=forecast)


def _gain(parts: list[tuple[float, Row]], run_seconds: float) -> float | None:
    changes = [s * (row.ratio.estimate - 1) for s, row in parts if row.ratio and not row.differs]
    return run_seconds / (run_seconds + sum(changes)) if len(changes) == len(parts) else None
