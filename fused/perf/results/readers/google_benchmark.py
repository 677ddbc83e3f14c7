"""Google Benchmark's JSON. Repetitions become one row's samples."""

import math
import re
from collections import Counter
from typing import Any

from fused.perf.documents import UnreadableError
from fused.perf.results.readers.run import (
    CaseIndex,
    Run,
    StoredCase,
    base_unit,
    facts,
    quantile,
    text_or_none,
)

_AGGREGATE = re.compile(r"(.*)_(mean|median|stddev|cv|BigO|RMS)", re.DOTALL)
_BOOKKEEPING = frozenset(
    (
        "family_index",
        "per_family_instance_index",
        "repetitions",
        "repetition_index",
        "threads",
        "iterations",
        "real_time",
    )
)
_PACING = ("real_time", "process_time")
_FLAGS = (*_PACING, "manual_time")
_OPTIONS = ("min_time", "min_warmup_time", "iterations", "repeats")
_OPTION_PREFIXES = tuple(f"{option}:" for option in _OPTIONS)
# Half the interquartile range of a normal distribution, in standard deviations.
_QUARTILE = 0.6745

Entry = dict[str, Any]


def recognise(document: dict[str, Any]) -> bool:
    return "context" in document and "benchmarks" in document


def read(document: dict[str, Any], case_index: CaseIndex) -> list[Run]:
    context = document["context"] or {}
    run = Run(
        "google-benchmark",
        machine=text_or_none(context.get("host_name")),
        context=facts(
            {
                "num_cpu": context.get("num_cpus"),
                "benchmark library": context.get("library_version"),
                "library build": context.get("library_build_type"),
            }
        ),
    ).set_dates(run=context.get("date"))
    groups = _group(document["benchmarks"])
    uses = Counter(map(_without_options, groups))
    for written, (repetitions, aggregates) in groups.items():
        name = _without_options(written) if uses[_without_options(written)] == 1 else written
        if not repetitions and not aggregates.keys() & {"median", "mean"}:
            continue  # A fitted complexity, which is no measurement.
        case = case_index.number(StoredCase(name, name, params=_arguments(name)))
        timed = [entry for entry in repetitions if _is_timed(entry)]
        if timed:
            run.add_samples(case, [_seconds(entry) for entry in timed], _counters(timed))
        elif repetitions:
            run.add(case, math.nan if repetitions[0].get("skipped") else None)
        else:
            centre = aggregates.get("median") or aggregates["mean"]
            value = _seconds(centre)
            half = (
                _QUARTILE * _seconds(aggregates["stddev"]) if "stddev" in aggregates else math.nan
            )
            run.add(case, value, (value - half, value + half), counters=_counters([centre]))
    return [run]


def _group(entries: list[Entry]) -> dict[str, tuple[list[Entry], dict[str, Entry]]]:
    groups: dict[str, tuple[list[Entry], dict[str, Entry]]] = {}
    names = {entry["name"] for entry in entries}
    for entry in entries:
        name, aggregate = str(entry.get("run_name", entry["name"])), entry.get("aggregate_name")
        # Old files mark an aggregate only by a suffix, which a benchmark's own name can have too.
        if "run_type" not in entry and (suffixed := _AGGREGATE.fullmatch(name)):
            stem = suffixed[1]
            if f"{stem}_stddev" in names or suffixed[2] in ("BigO", "RMS"):
                name, aggregate = suffixed.groups()
        if name not in groups:
            groups[name] = [], {}
        if aggregate:
            groups[name][1][aggregate] = entry
        else:
            groups[name][0].append(entry)
    return groups


def _is_timed(entry: Entry) -> bool:
    return "real_time" in entry and not entry.get("error_occurred") and not entry.get("skipped")


def _seconds(entry: Entry, key: str = "real_time") -> float:
    factor, unit = base_unit(str(entry.get("time_unit", "ns")))
    if unit != "seconds":
        raise UnreadableError(f"{entry['name']} has the unknown time_unit {unit!r}")
    return math.nan if entry[key] is None else float(entry[key]) * factor


def _counters(entries: list[Entry]) -> dict[str, float]:
    counters = {
        key: quantile(sorted([entry[key] for entry in entries if key in entry]), 0.5)
        for key, value in entries[0].items()
        if type(value) in (int, float) and key not in _BOOKKEEPING
    }
    if "cpu_time" in counters:
        counters["cpu_time"] = quantile(sorted([_seconds(e, "cpu_time") for e in entries]), 0.5)
    return counters


def _without_options(name: str) -> str:
    """How long to run and which clock to pace it by do not make it another benchmark."""
    family, *parts = name.split("/")
    kept = (p for p in parts if p not in _PACING and not p.startswith(_OPTION_PREFIXES))
    return "/".join([family, *kept])


def _arguments(name: str) -> tuple[tuple[str, str], ...]:
    """`BM_copy/64/threads:2` has the parameters family, arg1 and threads."""
    family, *parts = name.split("/")
    settings = {"family": family}
    for position, part in enumerate(parts, 1):
        key, named, value = part.partition(":")
        if part not in _FLAGS and key not in _OPTIONS:
            settings[key if named else f"arg{position}"] = value if named else part
    return tuple(settings.items())
