"""Our own JSON: a stored comparison, from `fused bench` or `fused compare`."""

import math
from dataclasses import asdict
from typing import Any

from fused.perf.comparison import json_format
from fused.perf.comparison.model import ComparisonData, Kind, Measurement, Row, Side, Verdict
from fused.perf.results.readers.run import CaseIndex, Role, Run, StoredCase, facts


def recognise(document: dict[str, Any]) -> bool:
    return document.get("format") == json_format.FORMAT


def read(document: dict[str, Any], case_index: CaseIndex) -> list[Run]:
    return runs_of(json_format.from_dict(ComparisonData, document), case_index)


def runs_of(comparison: ComparisonData, case_index: CaseIndex) -> list[Run]:
    """Two revisions are two runs. Implementations share a run, and differ in `impl`."""
    if comparison.kind is Kind.IMPLEMENTATIONS:
        return [_implementations(comparison, case_index)]
    base, head = _start(comparison, comparison.base), _start(comparison, comparison.head)
    # Uncommitted changes have no commit of their own.
    head.dirty = head.commit == base.commit
    for row in comparison.rows:
        settings = tuple(row.params.items())
        case = case_index.number(
            StoredCase(
                row.name, row.name, row.unit, settings, higher_is_better=row.higher_is_better
            )
        )
        if row.verdict is not Verdict.ADDED:
            _add(base, case, row, row.base)
        if row.verdict is not Verdict.REMOVED:
            _add(head, case, row, row.head)
    return [base, head]


def _implementations(comparison: ComparisonData, case_index: CaseIndex) -> Run:
    run = _start(comparison, comparison.head)
    base, head = comparison.base.label, comparison.head.label
    for row in comparison.rows:
        measured = {head: row.head, base: row.base, **{p.name: p.measurement for p in row.peers}}
        for impl, measurement in measured.items():
            case = StoredCase(
                row.name,
                f"{row.name} [{impl}]",
                row.unit,
                (*row.params.items(), ("impl", impl)),
                role=Role.MEASURED if impl == head else Role.CONTROL,
                control=f"{row.name} [{base}]" if impl == head else None,
                higher_is_better=row.higher_is_better,
            )
            _add(run, case_index.number(case), row, measurement)
    return run


def _start(comparison: ComparisonData, side: Side) -> Run:
    run = Run("fused", commit=side.commit).set_dates(run=comparison.date)
    if machine := comparison.machine:
        about = asdict(machine)
        versions = about.pop("versions")
        run.machine = machine.device or machine.cpu
        threads = f"threads={machine.threads}" if machine.threads else None
        run.environment = ", ".join(filter(None, (machine.isa, threads))) or None
        run.context = facts(about | versions)
    return run


def _add(run: Run, case: int, row: Row, measurement: Measurement | None) -> None:
    if measurement is None:
        run.add(case, None if row.verdict is Verdict.FAILED else math.nan)
        return
    counters = {"bytes_moved": row.bytes_moved, "flops": row.flops}
    counters |= asdict(measurement.memory) if measurement.memory else {}
    value = measurement.value
    half = math.nan if measurement.spread is None else measurement.spread * abs(value)
    known = {key: count for key, count in counters.items() if count is not None}
    run.add(
        case,
        value,
        (value - half, value + half),
        list(measurement.samples),
        {**measurement.extra_info, **known},
    )
