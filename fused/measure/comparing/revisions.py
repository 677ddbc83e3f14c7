"""Compares two revisions of a project."""

import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from fused.errors import UsageError
from fused.machine import describe_gpus
from fused.measure.comparing.choosing import (
    import_entry,
    on_own_thresholds,
    plan_cases,
    unmeasurable_import,
)
from fused.measure.comparing.explaining import Explainer
from fused.measure.comparing.fork_point import resolve_sides
from fused.measure.comparing.leaving_out import (
    affords_tracing,
    as_audits,
    reach_of,
    split,
)
from fused.measure.comparing.matching import once_per_command, renamed
from fused.measure.comparing.notes import machine_of, notes_on, on_newer_code
from fused.measure.comparing.part import Part
from fused.measure.comparing.schedule import Budget
from fused.measure.comparing.sweeps import Progress, Sweeper, failed_row
from fused.measure.project.build import build_revision
from fused.measure.project.config import Project, Revision
from fused.measure.project.interpreter import Interpreter
from fused.measure.project.settings import SuiteKind
from fused.measure.project.virtualenv import BuildError
from fused.measure.reach.survey import Reach
from fused.measure.timing.deadline import Deadline
from fused.measure.workers.cases import Suite
from fused.measure.workers.connection import WorkerError
from fused.measure.workers.handle import Worker
from fused.measure.workers.parents import ForkParents
from fused.measure.workers.selection import Selection
from fused.perf.comparison.comparison import Comparison
from fused.perf.comparison.model import DEFAULT_MIN_EFFECT, Kind, Row, Side, Verdict
from fused.perf.comparison.sequential import Rule

IMPORTING = "importing the benchmarks"


def compare(
    base: str | None,
    head: str | None = None,
    *,
    project: Project | str | Path | None = None,
    bench: str | Sequence[str] = (),
    cases: Collection[str] | None = None,
    min_effect: float | None = None,
    budget: float | None = None,
    threads: int | None = None,
    device: str = "cpu",
    progress: Progress | None = None,
    pairs_for_change: int = 0,
    base_python: str | Path | None = None,
    head_python: str | Path | None = None,
    parents: ForkParents | None = None,
    profile: bool = False,
    other_costs: bool = True,
    measure_all: bool = False,
    audits: int = 0,
    part: Part | None = None,
) -> Comparison:
    """`fused.compare` on this machine. Its docstring has the arguments."""
    project = Project.of(project)
    min_effect = project.config.min_effect if min_effect is None else min_effect
    threads = project.config.threads if threads is None else threads
    check_settings(min_effect=min_effect, budget=budget, threads=threads)
    if device not in ("cpu", "cuda"):
        raise UsageError(f"device must be 'cpu' or 'cuda', not {device!r}")
    report = progress or (lambda what, fraction: None)
    project.check_suite()
    selection = Selection(bench, cases)
    revisions, notes = (dict(part.revisions), []) if part else resolve_sides(project, base, head)
    pythons = {"base": base_python, "head": head_python}
    interpreters = {side: Interpreter.at(path) for side, path in pythons.items() if path}
    if interpreters and revisions["base"].label == revisions["head"].label:
        revisions = {side: replace(each, label=f"{side} env") for side, each in revisions.items()}
    reach = Reach()
    with ExitStack() as stack:
        parents = parents or stack.enter_context(ForkParents())
        workers, rows = _start(project, revisions, interpreters, parents, threads, stack, report)
        importing = Deadline(None)
        suites, rows = ({}, rows) if rows else _discover(workers, selection, report)
        if not rows:
            rows, entries = plan_cases(suites, revisions, selection, device, project.config, notes)
            notes += on_own_thresholds(entries, project.config)
            entries = [replace(entry, is_watched=other_costs) for entry in entries]
            entries += import_entry(workers, suites, selection, other_costs and bool(entries))
            rows += unmeasurable_import(entries, suites, revisions, selection)
            time = Budget(budget)
            if not measure_all and affords_tracing(time, importing.spent):
                reach = reach_of(workers, entries, parents, time, report)
            entries, left_out, audited = split(entries, reach, audits)
            entries = part.take(entries, time) if part else entries
            measured = sum(not entry.case.imports for entry in entries)
            rule = Rule(measured, min_effect, pairs_for_change=pairs_for_change, parts=time.parts)
            rows += as_audits(Sweeper(workers, entries, time, rule, report, parents).run(), audited)
            rows += left_out
            explainer = Explainer(suites, workers, parents, report)
            if project.config.times_tests and other_costs:
                rows = explainer.with_causes(rows)
            changed = [row for row in rows if row.verdict in (Verdict.SLOWER, Verdict.FASTER)]
            if profile and (due := [row for row in changed if not (row.cause or row.breakdown)]):
                rows = explainer.with_profiles(rows, due)
    if project.config.kind is SuiteKind.COMMAND and cases is None:
        rows = once_per_command(rows, suites)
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
        notes=(*notes_on(workers), *notes, *on_newer_code(rows, sides[0].label)),
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        uncovered=reach.uncovered,
    )


def add_profiles(
    comparison: Comparison,
    cases: Collection[str],
    project: Project,
    threads: int,
    progress: Progress,
    parents: ForkParents | None = None,
) -> Comparison:
    """Profile these cases of an earlier comparison of two commits, whatever their verdicts."""
    sides = {"base": comparison.base, "head": comparison.head}
    revisions = {key: project.revision(side.commit) for key, side in sides.items()}
    rows = [row for row in comparison.rows if row.name in cases]
    with ExitStack() as stack:
        parents = parents or stack.enter_context(ForkParents())
        workers, failed = _start(project, revisions, {}, parents, threads, stack, progress)
        suites = {} if failed else _discover(workers, Selection((), cases), progress)[0]
        profiled = Explainer(suites, workers, parents, progress).with_profiles(
            comparison.rows, rows
        )
    return replace(comparison, rows=tuple(profiled))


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


def _start(
    project: Project,
    revisions: Mapping[str, Revision],
    interpreters: Mapping[str, Interpreter],
    parents: ForkParents,
    threads: int,
    stack: ExitStack,
    progress: Progress,
) -> tuple[dict[str, Worker], list[Row]]:
    workers, failures = {}, []
    for side, revision in revisions.items():
        announce = partial(progress, f"building {revision.label}", None)
        try:
            build = build_revision(project, revision, announce, interpreters.get(side))
        except BuildError as error:
            cause = WorkerError(str(error), error.log)
            failures.append(failed_row(f"build of {revision.label}", revision.label, cause))
        else:
            workers[side] = stack.enter_context(Worker(build, parents, threads, probes_memory=True))
    return workers, failures


def _discover(
    workers: Mapping[str, Worker], selection: Selection, progress: Progress
) -> tuple[dict[str, Suite], list[Row]]:
    suites, failures = {}, []
    unwanted: set[str] = set()
    for side, worker in workers.items():
        label = worker.build.revision.label
        progress(IMPORTING, None)
        try:
            suites[side] = worker.discover(selection, unwanted)
        except WorkerError as error:
            failures.append(failed_row(f"import of {label}", label, error))
        else:
            cases = suites[side].cases.values()
            wanted = {case.module for case in cases if selection.matches(case.name)}
            is_narrow = wanted and not selection.needs_every_module
            unwanted = {case.module for case in cases} - wanted if is_narrow else set()
    if not failures and renamed(suites):
        for worker in workers.values():
            worker.stop()  # A name that was an accident of this process fails in the next.
    return suites, failures
