"""A comparison whose cases are spread over several machines, with both sides of a case on one."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fused.errors import UsageError, require_extra
from fused.measure.comparing import revisions
from fused.measure.comparing.fork_point import resolve_sides
from fused.measure.comparing.part import Part
from fused.measure.comparing.sweeps import Progress
from fused.measure.machines.pool import Order, Settings, silent
from fused.measure.project.config import Project, Revision
from fused.perf.comparison.comparison import Comparison
from fused.perf.comparison.costs import IMPORT_NAME, split_name
from fused.perf.comparison.model import Row, Verdict
from fused.text.units import count

if TYPE_CHECKING:
    from fused.measure.machines.dask import DaskPool

_LEAST_SECONDS = 1.0
_NOT_FOUND = "the worker that was to measure it has no such case"


def compare(
    base: str | None, head: str | None = None, *, scheduler: str | None = None, **options: Any
) -> Comparison:
    """Run today's benchmarks against two revisions in turns, as `fused compare` does.

    A revision that does not build or import gives failed rows, and only wrong use raises.

    Args:
        base: A git revision. "A...B" compares B with the commit where it forked from A.
        head: Another revision, or None for the working tree.
        project: A `Project`, its settings file, or a folder from which to look for one.
        bench: Regular expressions that select cases.
        cases: The exact names of cases.
        min_effect: The smallest change that matters, as a fraction. The default is the project's.
        budget: Seconds, which do not count building or finding the cases.
        threads: For the code that is timed. The default is the project's.
        device: "cuda" runs the cases whose parameter `device` is cuda, instead of the others.
        base_python, head_python: Run a side in this interpreter's environment.
        profile: Say why each case that changed did, once all have their verdicts.
        measure_all: Also measure the cases that the change cannot reach.
        audits: Measure this many of those.
        scheduler: The address of a Dask cluster, over whose workers the cases are spread.
        pairs_for_change: A case that has changed goes on to this many pairs of processes, if the
            budget allows, for a narrower interval.
        other_costs: False leaves out first calls, CPU time, the heap and the import, unless their
            rows are named. It is for following up a change that is already known.
        progress: Called with a text and the fraction that is done.
        parents: Lets several calls share their imports.

    Example:
        >>> table = fused.compare("main", bench="layer_norm", budget=60)
    """

    if scheduler is None:
        return revisions.compare(base, head, **options)
    _LOCAL.bind(base, head, **options)
    if options.pop("parents", None) or options.pop("audits", 0):
        raise UsageError("parents and audits are for this machine, so they take no scheduler")
    project = Project.of(options.pop("project", None))
    progress = options.pop("progress", None) or silent
    given = {key: options.get(key) for key in ("min_effect", "budget", "threads")}
    revisions.check_settings(**{key: each for key, each in given.items() if each is not None})
    project.check_suite()
    sides, notes = resolve_sides(project, base, head)
    require_extra("cluster", "distributed")
    from fused.measure.machines.dask import connect

    with connect(project, Settings(), scheduler, list(sides.values())) as pool:
        whole = _spread(pool, sides, options, progress)
    return replace(whole, notes=(*notes, *whole.notes))


_LOCAL = inspect.signature(revisions.compare)
vars(compare)["__signature__"] = _LOCAL.replace(
    parameters=[
        *(each for each in _LOCAL.parameters.values() if each.name != "part"),
        inspect.signature(compare).parameters["scheduler"],
    ]
)


def _spread(
    pool: "DaskPool", sides: Mapping[str, Revision], options: Mapping[str, Any], progress: Progress
) -> Comparison:
    """One worker finds the cases that the change reaches, and then each gets as many of them."""
    progress("building, and finding the cases, on the cluster", None)
    plan, found = pool.plan(Order(Part(sides), options))
    if not found.due:
        return plan
    shares = share_out(found.due, pool.size())
    options = {**options, "measure_all": True}
    if options.get("budget") is not None:
        options["budget"] = max(options["budget"] - found.spent, _LEAST_SECONDS)
    progress(f"measuring on {count(len(shares), 'worker')}", None)
    orders = [Order(Part(sides, cases, len(shares)), options) for cases in shares]
    return merged(plan, pool.compare_parts(orders, progress), found.due)


def share_out(names: Sequence[str], workers: int) -> list[frozenset[str]]:
    """Neighbours in a suite tend to cost alike, so they are dealt out in turn."""
    parts = min(workers, len(names))
    return [frozenset(names[start::parts]) for start in range(parts)]


def merged(plan: Comparison, parts: Sequence[Comparison], due: Sequence[str]) -> Comparison:
    """Each part repeats the rows that needed no measuring, which `plan` has too."""
    rows = {row.name: row for each in (*parts, plan) for row in each.rows}
    owners = {split_name(name)[0] for name in rows}
    # One failure may stand for others, and an import that is as it was may have no row.
    if not any(row.verdict is Verdict.FAILED for row in rows.values()):
        lost = (name for name in due if name not in owners and name != IMPORT_NAME)
        rows |= {name: Row(name, Verdict.FAILED, note=_NOT_FOUND) for name in lost}
    places = {name: place for place, name in enumerate(due)}
    ordered = sorted(rows.values(), key=lambda row: places.get(split_name(row.name)[0], len(due)))
    notes = [note for each in (plan, *parts) for note in each.notes]
    kinds = sorted({each.machine.cpu for each in parts if each.machine})
    if len(kinds) > 1:
        notes.append(f"The cases ran on several kinds of machine: {'; '.join(kinds)}.")
    return replace(
        parts[0], rows=tuple(ordered), notes=tuple(dict.fromkeys(notes)), uncovered=plan.uncovered
    )
