"""pytest-benchmark's files, from `--benchmark-json`, `--benchmark-save` or autosave."""

from typing import Any

from fused.perf.results.readers.run import (
    CaseIndex,
    Run,
    StoredCase,
    columns_of,
    facts,
    setting,
    text_or_none,
)

_NO_COMMIT = ("unversioned", "unknown")


def recognise(document: dict[str, Any]) -> bool:
    return "benchmarks" in document and ("machine_info" in document or "commit_info" in document)


def read(document: dict[str, Any], case_index: CaseIndex) -> list[Run]:
    machine = document.get("machine_info") or {}
    commit = document.get("commit_info") or {}
    cpu = machine.get("cpu") or {}
    python = machine.get("python_version")
    run = Run(
        "pytest-benchmark",
        commit=None if commit.get("id") in _NO_COMMIT else text_or_none(commit.get("id")),
        dirty=bool(commit.get("dirty")),
        machine=text_or_none(machine.get("node")),
        environment=python and f"{machine.get('python_implementation', 'Python')} {python}",
        context=facts(
            {
                "cpu": cpu.get("brand_raw") or cpu.get("brand"),
                "arch": machine.get("machine"),
                "os": f"{machine.get('system', '')} {machine.get('release', '')}".strip(),
                "python": python,
                "torch": machine.get("torch"),
            }
        ),
    ).set_dates(commit=commit.get("time"), run=document.get("datetime"))
    for entry in document["benchmarks"]:
        name = str(entry.get("fullname") or entry["name"])
        params = entry.get("params")
        settings = tuple([(key, setting(params[key])) for key in params]) if params else ()
        stats = entry.get("stats") or {}
        spread = stats.get("rounds") != 1
        run.add(
            case_index.number(StoredCase(name, name, params=settings)),
            stats.get("median", stats.get("mean")),
            (stats.get("q1"), stats.get("q3")) if spread else (None, None),
            stats.get("data"),
            columns_of(entry.get("extra_info")) | columns_of({"group": entry.get("group")}),
        )
    return [run]
