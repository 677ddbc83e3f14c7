"""hyperfine's `--export-json`, which records no date, machine or commit."""

from typing import Any

from fused.perf.results.readers.run import CaseIndex, Run, StoredCase, setting


def recognise(document: dict[str, Any]) -> bool:
    results = document.get("results")
    return isinstance(results, list) and all(
        isinstance(entry, dict) and "command" in entry for entry in results
    )


def read(document: dict[str, Any], case_index: CaseIndex) -> list[Run]:
    run = Run("hyperfine")
    for entry in document["results"]:
        command = str(entry["command"])
        params = entry.get("parameters") or {}
        settings = tuple((key, setting(value)) for key, value in params.items())
        case = case_index.number(StoredCase(command, command, params=settings))
        if any(code not in (0, "0") for code in entry.get("exit_codes") or ()):
            run.add(case, None)  # The time that a command took to fail says nothing.
        elif entry.get("times"):
            usage = {key: entry[key] for key in ("user", "system") if entry.get(key) is not None}
            run.add_samples(case, entry["times"], usage)
        else:
            run.add(case, entry.get("median", entry.get("mean")))
    return [run]
