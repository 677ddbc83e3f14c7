"""Compares two revisions of an asv project."""

import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from fused.errors import IncompleteError, UsageError
from fused.machine import Machine, describe_gpus, describe_machine
from fused.measure.comparing.schedule import Budget
from fused.measure.comparing.sweeps import Entry, Progress, Sweeper, failed_row
from fused.measure.project.build import build_revision
from fused.measure.project.config import Project, Revision
from fused.measure.project.virtualenv import BuildError
from fused.measure.workers.connection import WorkerError
from fused.measure.workers.handle import Suite, SuiteCase, Worker
from fused.measure.workers.selection import NoMatchError, Selection
from fused.perf.comparison.comparison import Comparison
from fused.perf.comparison.model import DEFAULT_MIN_EFFECT, Kind, Row, Side
from fused.perf.comparison.sequential import Rule

_HEADLINE_PACKAGES = ("torch", "numpy")


def compare(
    base: str,
    head: str | None = None,
    *,
    project: Project | str | Path | None = None,
    bench: str | Sequence[str] = (),
    cases: Collection[str] | None = None,
    min_effect: float = DEFAULT_MIN_EFFECT,
    budget: float | None = None,
    threads: int = 1,
    device: str = "cpu",
    progress: Progress | None = None,
    pairs_for_change: int = 0,
) -> Comparison:
    """Run today's benchmarks against two revisions in turns; `head=None` is the working tree.

    `project` is an asv.conf.json or a folder to look from. `bench` holds regular expressions and
    `cases` exact names. `budget` is in seconds, and does not count building. A revision that does
    not build or import gives failed rows, and only wrong use raises. A case that has changed goes
    on to `pairs_for_change` process pairs, if the budget allows, for a narrower interval.
    `device="cuda"` runs the cases whose parameter `device` is cuda, instead of the others.
    """
    check_settings(min_effect=min_effect, budget=budget, threads=threads)
    if device not in ("cpu", "cuda"):
        raise UsageError(f"device must be 'cpu' or 'cuda', not {device!r}")
    report = progress or (lambda what, fraction: None)
    project = project if isinstance(project, Project) else Project.load(project)
    project.check_suite()
    selection = Selection(bench, cases)
    revisions = {"base": project.revision(base), "head": project.revision(head)}
    notes: list[str] = []
    with ExitStack() as stack:
        workers, rows = _start(project, revisions, threads, stack, report)
        allowance = Budget(budget)
        suites, rows = ({}, rows) if rows else _discover(workers, report)
        if not rows:
            rows, entries = _plan(suites, revisions, selection, device, notes)
            rule = Rule(len(entries), min_effect, pairs_for_change=pairs_for_change)
            rows += Sweeper(workers, entries, allowance, rule, report).run()
    sides = [
        Side(revision.label, revision.commit, workers[key].loaded if key in workers else {})
        for key, revision in revisions.items()
    ]
    machine = machine_of(list(workers.values()), threads)
    return Comparison(
        Kind.REVISIONS,
        sides[0],
        sides[1],
        tuple(rows),
        replace(machine, device=describe_gpus()) if device == "cuda" else machine,
        min_effect,
        notes=(*_notes(workers), *notes),
        date=datetime.now(UTC).isoformat(timespec="seconds"),
    )


def check_settings(
    *, min_effect: float = DEFAULT_MIN_EFFECT, budget: float | None = None, threads: int = 1
) -> None:
    if sys.platform == "win32":
        raise UsageError("measuring revisions needs Linux or macOS; on Windows, use WSL")
    if not 0 < min_effect < 1:
        raise UsageError(f"min_effect is a fraction, such as 0.02 for 2%, not {min_effect}")
    if budget is not None and not budget > 0:
        raise UsageError(f"budget is a positive number of seconds, not {budget}")
    if threads < 1:
        raise UsageError(f"threads must be at least 1, not {threads}")


def machine_of(workers: Sequence[Worker], threads: int) -> Machine:
    found = workers[-1].versions if workers else {}
    versions = {name: found[name] for name in _HEADLINE_PACKAGES if name in found}
    return describe_machine(threads=threads, versions=versions)


def _start(
    project: Project,
    revisions: Mapping[str, Revision],
    threads: int,
    stack: ExitStack,
    progress: Progress,
) -> tuple[dict[str, Worker], list[Row]]:
    workers, failures = {}, []
    for side, revision in revisions.items():
        announce = partial(progress, f"building {revision.label}", None)
        try:
            build = build_revision(project, revision, announce)
        except BuildError as error:
            cause = WorkerError(str(error), error.log)
            failures.append(failed_row(f"build of {revision.label}", revision.label, cause))
        else:
            workers[side] = stack.enter_context(Worker(build, threads))
    return workers, failures


def _discover(
    workers: Mapping[str, Worker], progress: Progress
) -> tuple[dict[str, Suite], list[Row]]:
    suites, failures = {}, []
    for side, worker in workers.items():
        label = worker.build.revision.label
        progress(f"importing the benchmarks on {label}", None)
        try:
            suites[side] = worker.discover()
        except WorkerError as error:
            failures.append(failed_row(f"import of {label}", label, error))
    return suites, failures


def _plan(
    suites: Mapping[str, Suite],
    revisions: Mapping[str, Revision],
    selection: Selection,
    device: str,
    notes: list[str],
) -> tuple[list[Row], list[Entry]]:
    """The rows that are decided already, and the cases to run."""
    known = suites["head"].cases | suites["base"].cases
    matching = [case for case in known.values() if selection.matches(case.name)]
    chosen = _on_device(matching, selection, device, notes)
    cases = [case for case in chosen if not case.is_control or selection.asks_for_control(case)]
    if len(cases) < len(chosen):
        notes.append("Controls (impl='control') were left out; -b control runs them.")
    rows, entries = [], []
    for case in cases:
        broken = [side for side in suites if case.module in suites[side].broken]
        if broken:
            error = suites[broken[0]].broken[case.module]
            row = failed_row(case.name, revisions[broken[0]].label, error)
            rows.append(replace(row, params=case.params, unit=case.unit))
        else:
            entries.append(Entry(case, tuple(s for s in suites if case.name in suites[s].cases)))
    # A module that neither side can import has no case names, so it stands for them itself.
    for module, error in suites["head"].broken.items():
        name = module.partition(".")[2] or module
        if module in suites["base"].broken and (selection.matches(name) or not cases):
            rows.append(failed_row(name, "both sides", error))
    if not rows and not entries:
        if known and not selection.is_everything:
            raise selection.no_match(known)
        raise IncompleteError("the suite has no benchmarks; their names start with time_ or track_")
    return rows, entries


def _on_device(
    cases: Sequence[SuiteCase], selection: Selection, device: str, notes: list[str]
) -> list[SuiteCase]:
    chosen = [
        case
        for case in cases
        if case.device == device or (device == "cpu" and selection.asks_for_device(case))
    ]
    if cases and not chosen:
        other = cases[0].device
        raise NoMatchError(
            f"none of the selected cases is for {device}; use --device {other}, "
            "or give benchmarks a parameter `device` with the value 'cuda' to mark those for a GPU"
        )
    if device == "cpu" and len(chosen) < len(cases) and describe_gpus():
        notes.append("Cases for the GPU were left out; --device cuda runs them.")
    return chosen


def _notes(workers: Mapping[str, Worker]) -> list[str]:
    notes = [note for worker in workers.values() for note in worker.build.notes]
    if any(worker.shares_process for worker in workers.values()):
        notes.append(
            "Forking was unsafe here, so cases shared a process. To give each its own, at the cost "
            'of an import, set "launch_method": "spawn".'
        )
    if len(workers) == 2:
        base, head = workers.values()
        if base.build.folder == head.build.folder:
            notes.append("Both sides are the same code.")
        notes += [
            f"The sides ran on different versions of {name}: {version} and {head.versions[name]}."
            for name, version in base.versions.items()
            if head.versions.get(name, version) != version and name not in head.build.packages
        ]
    return list(dict.fromkeys(notes))
