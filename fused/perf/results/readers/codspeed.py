"""pytest-codspeed's `.codspeed/results_*.json`, which records no commit, date or machine."""

from typing import Any

from fused.perf.documents import UnreadableError
from fused.perf.results.readers.run import CaseIndex, Run, StoredCase, facts

_HEADLINE_PACKAGES = ("torch", "numpy")


def recognise(document: dict[str, Any]) -> bool:
    creator = document.get("creator")
    return isinstance(creator, dict) and creator.get("name") == "pytest-codspeed"


def read(document: dict[str, Any], case_index: CaseIndex) -> list[Run]:
    if "benchmarks" not in document:
        raise UnreadableError(
            "pytest-codspeed wrote no results into it; run with --codspeed-mode=walltime"
        )
    about = document.get("python") or {}
    python = (about.get("sysconfig") or {}).get("py_version")
    versions = {name: (about.get("dependencies") or {}).get(name) for name in _HEADLINE_PACKAGES}
    run = Run(
        "pytest-codspeed",
        environment=python and f"Python {python}",
        context=facts({"python": python, **versions}),
    )
    for entry in document["benchmarks"]:
        name, stats = str(entry.get("uri") or entry["name"]), entry["stats"]
        median, q1, q3 = (stats[f"{key}_ns"] * 1e-9 for key in ("median", "q1", "q3"))
        quartiles = (None, None) if stats.get("rounds") == 1 else (q1, q3)
        run.add(case_index.number(StoredCase(name, name)), median, quartiles)
    return [run]
