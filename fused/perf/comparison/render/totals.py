"""A race on recorded calls: its rows weighted by their counts, and what the run would gain."""

from collections.abc import Sequence

from fused.perf.comparison.model import (
    Check,
    ComparisonData,
    Measurement,
    Ratio,
    Row,
    Verdict,
)
from fused.text.units import format_change, format_gain, format_value

_WORST_FIRST = (Check.DIFFERS, Check.UNCHECKED, Check.AGREES)


def totals_of(rows: Sequence[Row]) -> list[Row]:
    """One for the forward rows, and one for those with the backward pass."""
    groups: dict[str, list[Row]] = {}
    for row in (each for each in rows if each.calls is not None):
        is_backward = row.params.get("mode") == "backward"
        groups.setdefault("total +backward" if is_backward else "total", []).append(row)
    return [_total(name, group) for name, group in groups.items()]


def _total(name: str, rows: Sequence[Row]) -> Row:
    calls = sum(row.calls or 0 for row in rows)
    timed = [(r.calls or 0, r.base, r.head, r.ratio) for r in rows if r.base and r.head and r.ratio]
    base = sum(count * side.value for count, side, _, _ in timed)
    if len(timed) < len(rows) or not base:
        return Row(name, Verdict.FAILED, calls=calls)

    def weighted(end: str) -> float | None:
        if not all(getattr(ratio, end) for *_, ratio in timed):
            return None
        return float(sum(n * side.value * getattr(r, end) for n, side, _, r in timed) / base)

    return Row(
        name,
        Verdict.INCONCLUSIVE,
        Measurement(base),
        Measurement(sum(count * side.value for count, _, side, _ in timed)),
        Ratio(weighted("estimate") or 1, weighted("low"), weighted("high")),
        check=next((c for c in _WORST_FIRST if any(row.check is c for row in rows)), None),
        calls=calls,
    )


def forecast_line(comparison: ComparisonData) -> str:
    if (forecast := comparison.forecast) is None:
        return ""
    share = (
        f"{forecast.op} takes {forecast.share:.1%} of the run's {format_value(forecast.seconds)}"
    )
    if (gain := forecast.gain) is None:
        return share
    after = f"{format_value(forecast.seconds / gain)} ({format_change(1 / gain)})"
    return f"{share}, which with {comparison.head.label} would be {after}: {format_gain(gain)}"
