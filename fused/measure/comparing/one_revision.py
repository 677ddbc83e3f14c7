"""Measures one revision by itself, for a history. Only `compare` gives verdicts."""

import itertools
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from fused.errors import IncompleteError
from fused.machine import Machine
from fused.measure.comparing.notes import machine_of
from fused.measure.comparing.reference import (
    REFERENCE,
    Reference,
    agree,
    open_reference,
    wants_more_turns,
)
from fused.measure.comparing.revisions import IMPORTING, check_settings
from fused.measure.comparing.sweeps import Progress
from fused.measure.project.build import build_revision
from fused.measure.project.config import Project, Revision
from fused.measure.project.virtualenv import BuildError
from fused.measure.timing.cores import CoreChoice
from fused.measure.workers.cases import Suite, SuiteCase
from fused.measure.workers.connection import WorkerError
from fused.measure.workers.handle import SkippedError, Worker
from fused.measure.workers.pair import PairSide, SideError, run_pair
from fused.measure.workers.parents import ForkParents
from fused.measure.workers.restarting import in_new_processes
from fused.measure.workers.selection import NO_BENCHMARKS, Selection

HISTORY_SECONDS = 0.04
# For a case whose processes disagree about its ratio to the reference.
_SPARE_PROCESSES = 8
# They get this share of the time that the others took, or else so many seconds if that is more.
_SPARE_SHARE, _LEAST_SPARE_SECONDS = 0.3, 60.0


@dataclass
class CaseResult:
    case: SuiteCase
    status: Literal["ok", "skipped", "failed"] = "ok"
    samples: list[list[float]] = field(default_factory=list)  # by process, then by round
    note: str = ""
    traceback: str = ""
    reference: list[list[float]] = field(default_factory=list)  # its times in the same rounds


@dataclass(frozen=True)
class RevisionResult:
    revision: Revision
    machine: Machine
    cases: list[CaseResult]
    benchmarks: dict[str, dict[str, Any]]  # asv's benchmarks.json, which a case's index refers to
    # What stopped a whole part: "build", "import" or a module's name. Each has a `traceback`.
    broken: dict[str, WorkerError]
    loaded: dict[str, str]
    versions: dict[str, str]  # of every third-party package that was imported
    unmet_pins: tuple[str, ...] = ()  # versions that the matrix names and the environment lacks


def measure_revision(
    revision: str | None = None,
    *,
    project: Project | str | Path | None = None,
    bench: str | Sequence[str] = (),
    cases: Collection[str] | None = None,
    processes: int = 3,
    seconds: float = HISTORY_SECONDS,
    threads: int | None = None,
    reference: str | None = None,
    progress: Progress | None = None,
    parents: ForkParents | None = None,
) -> RevisionResult:
    """Time the cases of one revision, and return their raw samples in `cases`.

    A control takes turns with its twin, which is the case that differs from it only in `impl`.

    Args:
        revision: A git revision, or None for the working tree.
        project: A `Project`, its settings file, or a folder from which to look for one.
        bench: Regular expressions that select cases.
        cases: The exact names of cases.
        processes: How many processes time each case.
        seconds: The least time for which each of them does.
        threads: For the code that is timed.
        reference: A commit at which each timed case also runs, in turns with itself.
        progress: Called with a text and the fraction that is done.
        parents: Lets several calls share their imports.

    Example:
        >>> result = fused.measure.measure_revision("main", processes=1)
    """
    project = Project.of(project)
    threads = project.config.threads if threads is None else threads
    check_settings(threads=threads)
    report = progress or (lambda what, fraction: None)
    project.check_suite()
    selection, resolved = Selection(bench, cases), project.revision(revision)
    workers: list[Worker] = []
    with ExitStack() as stack:
        parents = parents or stack.enter_context(ForkParents())
        try:
            announce = partial(report, f"building {resolved.label}", None)
            build = build_revision(project, resolved, announce)
            workers.append(stack.enter_context(Worker(build, parents, threads)))
            report(IMPORTING, None)
            suite = workers[0].discover(selection)
        except BuildError as error:
            suite = Suite(broken={"build": WorkerError(str(error), error.log)})
        except WorkerError as error:
            suite = Suite(broken={"import": error})
        results = [
            CaseResult(case) for case in suite.cases.values() if selection.matches(case.name)
        ]
        if project.config.times_tests and suite.cases:
            suite.broken.clear()  # A test that fails is no failure of the commit's measurement.
        if suite.cases and not results and not suite.broken:
            raise selection.no_match(suite.cases)
        groups = _with_controls(results)
        if any(len(group) > 1 for group in groups):
            workers.append(stack.enter_context(Worker(build, parents, threads)))
            workers[1].steps = workers[0].steps
        fixed = None
        if reference:
            announce = partial(report, f"building {reference[:8]}", None)
            wanted = [result.case for result in results]
            fixed = open_reference(project, reference, wanted, parents, threads, stack, announce)
        together, choice = [*workers, fixed.worker] if fixed else workers, CoreChoice(threads)
        pairs = itertools.count()
        for sweep in _sweeps(processes) if results else ():
            due = {g[0].case.name: g for g in groups if sweep < processes or _wants_process(g[0])}
            firsts = [group[0].case for group in due.values()]
            for case in itertools.chain.from_iterable(
                in_new_processes(together, firsts, sweep, parents)
            ):
                report(case.name, min(next(pairs) / (processes * len(groups)), 1))
                _sample(due[case.name], workers, fixed, seconds, choice.cores())
    loaded, versions = (workers[0].loaded, workers[0].versions) if workers else ({}, {})
    unmet = workers[0].build.unmet_pins if workers else ()
    machine = machine_of(workers, threads)
    return RevisionResult(
        resolved, machine, results, suite.benchmarks, suite.broken, loaded, versions, unmet
    )


def list_cases(
    revision: str | None,
    project: Project,
    bench: Sequence[str] = (),
    progress: Progress | None = None,
) -> tuple[list[str], Mapping[str, WorkerError]]:
    """The names that match, and whatever failed to build or import."""
    result = measure_revision(
        revision, project=project, bench=bench, processes=0, progress=progress
    )
    if not result.cases and not result.broken:
        raise IncompleteError(NO_BENCHMARKS)
    return [case.case.name for case in result.cases], result.broken


def _sweeps(processes: int, clock: Callable[[], float] = time.monotonic) -> Iterator[int]:
    """On a noisy machine, the spare ones of a large suite would take up a whole night."""
    start = clock()
    yield from range(processes)
    end = clock() + max(_SPARE_SHARE * (clock() - start), _LEAST_SPARE_SECONDS)
    spare = range(processes, processes + _SPARE_PROCESSES)
    yield from itertools.takewhile(lambda _: clock() < end, spare)


def _wants_process(result: CaseResult) -> bool:
    return not agree(result.reference, result.samples)


def _with_controls(results: list[CaseResult]) -> list[list[CaseResult]]:
    def key(case: SuiteCase) -> tuple[str, ...]:
        return case.benchmark, *(value for name, value in case.params.items() if name != "impl")

    controls = {key(result.case): result for result in results if result.case.is_control}
    groups = [[result] for result in results if not result.case.is_control]
    for group in groups:
        if control := controls.pop(key(group[0].case), None):
            group.append(control)
    return groups + [[control] for control in controls.values()]


def _sample(
    group: list[CaseResult],
    workers: list[Worker],
    reference: Reference | None,
    seconds: float,
    cores: list[int],
) -> None:
    """Add one process's samples. If one side stops, the others go on without it."""
    while running := {result.case.name: result for result in group if result.status == "ok"}:
        pair = {
            name: PairSide(worker, result.case)
            for (name, result), worker in zip(running.items(), workers, strict=False)
        }
        if reference and group[0].status == "ok":
            pair |= reference.side(group[0].case)
        try:
            wants_more = partial(wants_more_turns, group[0].case.name, seconds)
            values = run_pair(pair, seconds=seconds, cores=cores, wants_more=wants_more)
        except SideError as error:
            if reference and error.side == REFERENCE:
                del reference.cases[group[0].case.name]
                continue
            stopped = running[error.side]
            stopped.note, stopped.samples = str(error), []
            if isinstance(error.cause, SkippedError):
                stopped.status = "skipped"
            else:
                stopped.status, stopped.traceback = "failed", error.cause.traceback
        else:
            if REFERENCE in values:
                group[0].reference.append(values.pop(REFERENCE))
            for name, rounds in values.items():
                running[name].samples.append(rounds)
            return
