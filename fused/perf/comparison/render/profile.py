"""A row's profile: a few lines for the terminal, and tables and a flame graph for a page."""

from collections.abc import Sequence

from fused.perf.comparison.model import Row
from fused.perf.comparison.profile_model import Breakdown, FunctionChange, OpChange
from fused.perf.comparison.render.flame import flame_graph
from fused.text.tables.layout import Cell, Detail, Table, Tone
from fused.text.units import format_difference, format_number, format_value, scale_for

_LINES, _OP_LINES, _TABLE_ROWS = 4, 3, 12
_EDITED, _ROUGH = "(edited)", "(rough)"
_FUSED = "A kernel that does the work of several modules counts for one of them."


def profile_lines(row: Row) -> list[str]:
    if not (breakdown := row.breakdown):
        return []
    unit, most = _unit(row), _most(breakdown, _LINES)
    lines = [_function_line(each, unit, breakdown) for each in row.profile[:most]]
    verdict = _verdict(row, breakdown, row.profile[:most])
    ops = [_op_line(each, unit) for each in breakdown.ops[:_OP_LINES]]
    return [*lines, *verdict, *ops, *_notes(breakdown)]


def profile_detail(row: Row) -> Detail:
    assert row.breakdown is not None
    breakdown, unit = row.breakdown, _unit(row)
    shown = row.profile[:_TABLE_ROWS]
    tables = [_function_table(shown, unit, breakdown.by)] if shown else []
    tables += [_op_table(breakdown.ops[:_TABLE_ROWS], unit)] if breakdown.ops else []
    remarks = [*_verdict(row, breakdown, shown), *_notes(breakdown)]
    return Detail(profile_lines(row), tables, remarks, flame_graph(breakdown, unit))


def _notes(breakdown: Breakdown) -> tuple[str, ...]:
    return (*breakdown.notes, _FUSED) if breakdown.by == "module" else breakdown.notes


def _unit(row: Row) -> str:
    return "seconds" if row.unit == "seconds" else "bytes"


def _most(breakdown: Breakdown, usual: int) -> int:
    """Optimising a model changes most of its modules."""
    return _TABLE_ROWS if breakdown.by == "module" else usual


def _verdict(row: Row, breakdown: Breakdown, shown: Sequence[FunctionChange]) -> list[str]:
    if breakdown.failure:
        return [f"No profile: {breakdown.failure}"]
    if not shown:
        is_memory = row.unit != "seconds"
        subject = f"No {breakdown.by}" if breakdown.ops else "Nothing"
        return [] if breakdown.ops and is_memory else [f"{subject} stands out in the profile."]
    listed = sum(each.head - each.base for each in shown)
    these = "This explains" if len(shown) == 1 else "These explain"
    more = f"; {len(row.profile) - len(shown)} more stand out" if row.profile[len(shown) :] else ""
    if not breakdown.change or not 0 < listed / breakdown.change < 2:
        whole = format_difference(breakdown.change, _unit(row))
        return [f"The whole change under the profiler is {whole}{more}."]
    share = listed / breakdown.change  # Over 1, others moved a little the other way.
    return [f"{these} {f'{share:.0%}' if share < 1 else 'all'} of the change{more}."]


def _function_line(entry: FunctionChange, unit: str, breakdown: Breakdown) -> str:
    change = " ".join(filter(None, _change(entry, unit)))
    parts = [f"{change} in {entry.function}{f' {_EDITED}' if entry.touched else ''}"]
    if breakdown.by == "module":
        parts.append(_from_to(entry.base, entry.head, unit))
    elif entry.base_calls != entry.head_calls:
        parts.append(f"{_calls(entry)} calls{f' from {_origin(entry)}' if entry.origin else ''}")
    if entry.was:
        parts.append(f"was {entry.was}")
    if entry.place:
        parts.append(f"at {entry.place}")
    return ", ".join(parts)


def _op_line(entry: OpChange, unit: str) -> str:
    calls = _calls(entry)
    parts = [f"{entry.op} {calls} {'call' if calls.split()[-1] == '1' else 'calls'}"]
    if unit == "seconds":
        change, bounds = _change(entry, unit)
        parts.append(f"{change} {bounds}" if bounds == _ROUGH else change)
    if entry.head_bytes != entry.base_bytes:
        parts.append(format_difference(entry.head_bytes - entry.base_bytes, "bytes"))
    if shapes := _shapes(entry):
        parts.append(f"on {shapes}")
    if entry.place:
        parts.append(f"at {entry.place}")
    return ", ".join(parts)


def _function_table(entries: Sequence[FunctionChange], unit: str, by: str) -> Table:
    rows = []
    for entry in entries:
        facts = [_EDITED if entry.touched else "", entry.was and f"was {entry.was}", entry.place]
        calls = Cell(_calls(entry), f"from {_origin(entry)}" if entry.origin else "")
        rows.append(
            [
                Cell(entry.function, " ".join(filter(None, facts))),
                Cell(*_change(entry, unit), _tone(entry.head - entry.base)),
                Cell(_from_to(entry.base, entry.head, unit)),
                Cell(_from_to(entry.base_total, entry.head_total, unit)),
                *([calls] if by == "function" else []),
            ]
        )
    rest = ["with callees", "calls"] if by == "function" else ["with sub-modules"]
    return Table([by, "change", "itself", *rest], rows, (0, 4))


def _op_table(entries: Sequence[OpChange], unit: str) -> Table:
    rows = []
    for entry in entries:
        grown = entry.head_bytes - entry.base_bytes
        tone = _tone(entry.head - entry.base) if unit == "seconds" else ""
        rows.append(
            [
                Cell(entry.op, entry.place),
                Cell(*_change(entry, "seconds"), tone),
                Cell(_calls(entry)),
                Cell(format_difference(grown, "bytes") if grown else "same", tone=_tone(grown)),
                Cell(_shapes(entry)),
            ]
        )
    return Table(["torch op", "change", "calls", "allocated", "inputs"], rows, (0, 4))


def _change(entry: FunctionChange | OpChange, unit: str) -> tuple[str, str]:
    """The change, and its bounds in the same unit."""
    change = entry.head - entry.base
    if entry.low is None or entry.high is None or entry.low == entry.high:
        return format_difference(change, unit), ""
    if entry.low < 0 < entry.high:  # It stands out for another reason, such as its calls.
        return format_difference(change, unit), _ROUGH
    divisor = scale_for(change, unit)[0]
    low, high = (
        f"{'+' if v > 0 else ''}{format_number(v / divisor)}" for v in (entry.low, entry.high)
    )
    return format_difference(change, unit), f"[{low}, {high}]"


def _from_to(base: float, head: float, unit: str) -> str:
    return " → ".join(format_value(each, unit) if each else "0" for each in (base, head))


def _calls(entry: FunctionChange | OpChange) -> str:
    return " → ".join(
        format_value(n, "") for n in dict.fromkeys((entry.base_calls, entry.head_calls))
    )


def _origin(entry: FunctionChange) -> str:
    return f"{entry.origin}{f' {_EDITED}' if entry.origin_touched else ''}"


def _shapes(entry: OpChange) -> str:
    sides = dict.fromkeys(filter(None, (entry.base_shapes, entry.head_shapes)))
    return " → ".join(" ".join(f"[{shapes}]" for shapes in side) for side in sides)


def _tone(change: float) -> Tone:
    return "bad" if change > 0 else "good" if change < 0 else ""
