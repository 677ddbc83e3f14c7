"""pyperf's files, pyperformance's among them. Warm-ups and calibration runs are left out."""

from typing import Any

from fused.perf.results.readers.run import (
    CaseIndex,
    Run,
    StoredCase,
    facts,
    text_or_none,
)


def recognise(document: dict[str, Any]) -> bool:
    benchmarks = document.get("benchmarks")
    return (
        isinstance(benchmarks, list)
        and "version" in document
        and all(isinstance(entry, dict) and "runs" in entry for entry in benchmarks)
    )


def read(document: dict[str, Any], case_index: CaseIndex) -> list[Run]:
    run = Run("pyperf")
    for entry in document["benchmarks"]:
        # A fact is stored at the highest level that shares it.
        levels = (document, entry, *entry["runs"][:1])
        about = {key: value for at in levels for key, value in (at.get("metadata") or {}).items()}
        if not run.cases:
            run = _describe(about)
        name = str(about.get("name", "unnamed"))
        unit = str(about.get("unit", "second")).replace("integer", "count")
        samples = [v for each in entry["runs"] for v in each.get("values", each.get("samples", ()))]
        run.add_samples(case_index.number(StoredCase(name, name, unit)), samples)
    return [run]


def _describe(about: dict[str, Any]) -> Run:
    python = about.get("python_version")
    return Run(
        "pyperf",
        commit=text_or_none(about.get("commit_id")),
        machine=text_or_none(about.get("hostname")),
        environment=python and f"{about.get('python_implementation', 'python')} {python}",
        context=facts(
            {
                "cpu": about.get("cpu_model_name"),
                "num_cpu": about.get("cpu_count"),
                "os": about.get("platform"),
                "python": python,
            }
        ),
    ).set_dates(commit=about.get("commit_date"), run=about.get("date"))
