"""Names, values and units: a script's own JSON, and github-action-benchmark's `data.js`."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from fused.perf.documents import UnreadableError
from fused.perf.results.readers.run import CaseIndex, Run, StoredCase, base_unit, text_or_none

_PER_CALL = re.compile(r"\s*/\s*(iter|op|call)$")
_DIRECTIONS = {"customBiggerIsBetter": True, "customSmallerIsBetter": False}

Entry = dict[str, Any]


def is_entry(document: object) -> bool:
    return isinstance(document, dict) and document.keys() >= {"name", "value"}


def is_list(document: object) -> bool:
    return isinstance(document, list) and any(map(is_entry, document))


def recognise(document: dict[str, Any]) -> bool:
    suites = document.get("entries")
    return isinstance(suites, dict) and all(
        isinstance(runs, list) and all(isinstance(run, dict) and "benches" in run for run in runs)
        for runs in suites.values()
    )


def read(document: dict[str, Any], case_index: CaseIndex) -> list[Run]:
    """A suite's name stands for the machine, since projects keep one for each kind of runner."""
    runs = []
    for suite, entries in document["entries"].items():
        for entry in entries:
            commit = entry.get("commit") or {}
            run = Run("github-action-benchmark", text_or_none(commit.get("id")), machine=suite)
            run.set_dates(commit=commit.get("timestamp"), run=entry.get("date"))
            runs.append(fill(run, entry["benches"], case_index, _DIRECTIONS.get(entry.get("tool"))))
    return runs


def fill(
    run: Run, entries: Iterable[Entry], case_index: CaseIndex, rising: bool | None = None
) -> Run:
    """The values of a name that repeats are its samples."""
    samples: dict[StoredCase, list[float | None]] = defaultdict(list)
    for entry in entries:
        if entry["name"] is None or not (name := str(entry["name"]).strip()):
            raise UnreadableError("an entry has no name")
        factor, unit = _unit(str(entry.get("unit") or "unit"))
        stated = entry.get("higher_is_better")
        case = StoredCase(
            str(entry.get("benchmark", name)),
            name,
            unit,
            tuple((str(key), str(text)) for key, text in (entry.get("params") or {}).items()),
            higher_is_better=stated if isinstance(stated, bool) else rising,
        )
        samples[case].append(None if entry["value"] is None else _number(entry) * factor)
    units = Counter(case.name for case in samples)
    for case, values in samples.items():
        # Go's benchmarks give ns/op, B/op and allocs/op under one name.
        own = replace(case, name=f"{case.name} [{case.unit}]") if units[case.name] > 1 else case
        known = [value for value in values if value is not None and math.isfinite(value)]
        if len(known) > 1:
            run.add_samples(case_index.number(own), known)
        else:
            run.add(case_index.number(own), known[0] if known else values[0])
    return run


def _number(entry: Entry) -> float:
    try:
        return float(entry["value"])
    except (TypeError, ValueError):
        raise UnreadableError(
            f"the value of {entry['name']} is {entry['value']!r:.40}, which is not a number"
        ) from None


def _unit(text: str) -> tuple[float, str]:
    factor, unit = base_unit(_PER_CALL.sub("", text))
    return (factor, unit) if unit in ("seconds", "bytes") else (1.0, text.strip())
