"""Adds exact tensor memory to a row, and lets it decide where it is asked to."""

from collections.abc import Sequence
from dataclasses import replace

from fused.perf.comparison.model import Measurement, Memory, Row, Verdict
from fused.perf.comparison.rows import exact_row
from fused.text.units import format_change


def with_tensor_memory(
    row: Row,
    base: Sequence[Memory],
    head: Sequence[Memory],
    *,
    decides: bool,
    threshold: float = 0,
) -> Row:
    """`base` and `head` hold what several processes found. Only a figure that repeats is exact."""
    if not (row.base and row.head) or not all(len(set(side)) == 1 for side in (base, head)):
        return row
    before, after = base[0], head[0]
    if not (before.allocations or after.allocations):
        return row
    row = _attach(row, before, after)
    if not decides or min(len(base), len(head)) < 2 or row.verdict is Verdict.SLOWER:
        return row
    for old, new, unit, what in (
        (before.peak_bytes, after.peak_bytes, "bytes", "peak of its tensors"),
        (before.allocations, after.allocations, "allocations", "count of its tensors"),
    ):
        if abs(new - old) > threshold * old:
            if new < old and row.unit == "seconds":
                return row  # It is a time that the case is for.
            note = f"This is the exact {what}; {_own_verdict(row)}."
            exact = exact_row(row.name, old, new, unit)
            return replace(
                exact,
                base=row.base and replace(row.base, value=old, spread=None, samples=()),
                head=row.head and replace(row.head, value=new, spread=None, samples=()),
                replicates=row.replicates,
                params=row.params,
                note=note,
            )
    return row


def _attach(row: Row, before: Memory, after: Memory) -> Row:
    def having(side: Measurement | None, memory: Memory) -> Measurement | None:
        return side and replace(side, memory=memory)

    return replace(row, base=having(row.base, before), head=having(row.head, after))


def _own_verdict(row: Row) -> str:
    if row.unit != "seconds":
        return "resident memory is too coarse to judge it by"
    change = f" ({format_change(row.ratio.estimate)})" if row.ratio else ""
    return f"its time was {row.verdict}{change}"
