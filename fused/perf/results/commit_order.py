"""Puts runs in the order of their code: by git where it knows the commits, else by date."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fused.git import try_git
from fused.perf.results.readers.run import Run

_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
# The newest commits reach the others, and this many fit on any command line.
_MAX_TIPS = 4000


@dataclass(frozen=True)
class PlacedRevision:
    """One state of the code: a commit, or a single run where no commit identifies it."""

    order: int
    label: str
    commit: str | None
    time: float | None
    subject: str | None


@dataclass(frozen=True)
class _GitCommit:
    rank: int
    time: float
    # Dates run backwards after a rebase. This one never does, so that it can be sorted on.
    steady_time: float
    subject: str


def place(runs: Sequence[Run], repo: Path | None) -> list[PlacedRevision]:
    """Each run's revision."""
    known = _ask_git(repo, runs) if repo else {}
    keys = [run.commit if run.commit and not run.dirty else i for i, run in enumerate(runs)]
    first_runs: dict[str | int, Run] = {}
    for key, run in zip(keys, runs, strict=True):
        if key not in first_runs or first_runs[key].commit_time is None:
            first_runs[key] = run

    def when(key: str | int) -> tuple[float, int, bool, float]:
        run = first_runs[key]
        if commit := known.get(run.commit or ""):
            return commit.steady_time, commit.rank, run.dirty, run.run_time or 0
        return run.commit_time or run.run_time or 0, -1, run.dirty, run.run_time or 0

    revisions = {}
    taken: Counter[str] = Counter()
    for order, key in enumerate(sorted(first_runs, key=when)):
        run = first_runs[key]
        commit = known.get(run.commit or "")
        label = run.commit[:8] + ("+" if run.dirty else "") if run.commit else _stem(run.file)
        taken[label] += 1
        revisions[key] = PlacedRevision(
            order,
            label if taken[label] == 1 else f"{label} ({taken[label]})",
            run.commit,
            commit.time if commit else run.commit_time or run.run_time,
            commit.subject if commit else None,
        )
    return [revisions[key] for key in keys]


def _stem(file: str) -> str:
    return file.rpartition("/")[2].removesuffix(".gz").removesuffix(".json") or "run"


def _ask_git(repo: Path, runs: Sequence[Run]) -> dict[str, _GitCommit]:
    times = {
        run.commit: run.commit_time or 0
        for run in runs
        if run.commit and _HASH.fullmatch(run.commit)
    }
    if not times:
        return {}
    tips = sorted(times, key=times.__getitem__)[-_MAX_TIPS:]
    options = ("--ignore-missing", "--topo-order", "--reverse", "--format=%H %ct %s")
    known = {}
    steady = 0.0
    for rank, line in enumerate((try_git(repo, "rev-list", *options, *tips) or "").split("\n")):
        commit, _, rest = line.partition(" ")
        if commit in times:
            time, _, subject = rest.partition(" ")
            steady = max(steady, float(time))
            known[commit] = _GitCommit(rank, float(time), steady, subject)
    return known
