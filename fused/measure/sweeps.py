"""Gives every unsettled case one more process pair, sweep after sweep, until time runs out."""

import itertools
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from fused.measure.budget import Budget
from fused.measure.connection import WorkerError, WorkerTimeoutError
from fused.measure.cores import idlest_cores
from fused.measure.pairs import Entrant, SideError, play
from fused.measure.timer import TURN_SECONDS
from fused.measure.workers import Case, Worker
from fused.perf.comparison import Row, Verdict
from fused.perf.comparison_rows import pooled
from fused.perf.render.units import higher_is_better
from fused.perf.statistics_sequential import Evidence, Rule, assess, is_settled, pairs_to_settle

# Told what is happening and, where it is known, the fraction done.
Progress = Callable[[str, float | None], object]

# Resident memory moves by this much with the kernel's batching and the allocator's mood.
_RSS_RESOLUTION = 2**20


@dataclass
class Trial:
    """One case's progress through a comparison."""

    case: Case
    sides: tuple[str, ...]  # "base", "head" or both: those that have the case
    evidence: Evidence
    row: Row | None = None  # set once it is settled
    spent: float = 0
    last_cost: float = 0

    @staticmethod
    def of(case: Case, sides: Sequence[str]) -> "Trial":
        higher = (
            higher_is_better(case.unit) if case.higher_is_better is None else case.higher_is_better
        )
        resolution = _RSS_RESOLUTION if case.type == "peakmemory" else 0
        return Trial(case, tuple(sides), Evidence(case.name, case.unit, bool(higher), resolution))


class Sweeper:
    def __init__(
        self, workers: Mapping[str, Worker], budget: Budget, rule: Rule, progress: Progress
    ) -> None:
        self.workers, self.budget, self.rule, self.progress = workers, budget, rule, progress
        self._random = random.Random()

    def run(self, trials: Sequence[Trial]) -> list[Row]:
        """The first sweep uses the workers' running processes. Each later one starts new ones."""
        restart_cost = 0.0
        for sweep in itertools.count():
            chosen = self._choose(trials, restart_cost)
            if not chosen:
                break
            if sweep:
                start = self.budget.clock()
                self._restart(chosen, sweep)
                restart_cost = self.budget.clock() - start
            cores = idlest_cores(self.workers["head"].threads)
            seconds = self.budget.slice(len(chosen), sweep)
            for trial in self._random.sample(chosen, len(chosen)):
                if self.budget.allows(trial.evidence.pairs, trial.last_cost):
                    self._report(trials, trial)
                    self._play(trial, seconds, cores)
        return [replace(self._row(trial), params=trial.case.params) for trial in trials]

    def _choose(self, trials: Sequence[Trial], restart_cost: float) -> list[Trial]:
        affordable = [
            trial
            for trial in trials
            if not trial.row
            and self.budget.allows(trial.evidence.pairs, restart_cost + trial.last_cost)
        ]
        # A slow case waits once it has had twice its share, or it would starve the quick ones.
        share = self.budget.limit / max(len(trials), 1)
        return [trial for trial in affordable if trial.spent < 2 * share] or affordable

    def _restart(self, trials: Sequence[Trial], sweep: int) -> None:
        modules = sorted({trial.case.module for trial in trials})
        workers = self._random.sample(list(self.workers.values()), len(self.workers))
        for worker in workers:
            worker.restart(modules, hash_seed=sweep)
        for worker in workers:
            try:
                worker.wait_until_ready()
            except WorkerError:
                worker.stop()  # Each case will try again, and report the error as its own.

    def _report(self, trials: Sequence[Trial], current: Trial) -> None:
        settled = sum(trial.row is not None for trial in trials)
        done = max(settled / len(trials), min(self.budget.spent / self.budget.limit, 1))
        pair = current.evidence.pairs + 1
        self.progress(f"{settled}/{len(trials)} settled; pair {pair}, {current.case.name}", done)

    def _play(self, trial: Trial, seconds: float, cores: list[int]) -> None:
        case, evidence = trial.case, trial.evidence
        entrants = {side: Entrant(self.workers[side], case) for side in trial.sides}
        slow = evidence.pairs > 0 and min(evidence.base[-1] + evidence.head[-1]) > TURN_SECONDS
        start, patience = self.budget.clock(), self.budget.patience
        try:
            values = play(entrants, seconds=seconds, cores=cores, patience=patience, slow=slow)
        except SideError as error:
            cause = error.cause
            if not (isinstance(cause, WorkerTimeoutError) and cause.seconds == patience):
                trial.row = self._stopped(trial, error, cores)
            elif evidence.pairs:
                trial.row = self._row(trial)
            else:
                cause = WorkerError(f"{cause}, all that --budget allowed", cause.traceback)
                trial.row = failed_row(case.name, self._label(error.side), cause)
            self.budget.refund(self.budget.clock() - start)
            return
        trial.last_cost = self.budget.clock() - start
        trial.spent += trial.last_cost
        if len(values) == 1:
            base, head = (pooled([values[s]]) if s in values else None for s in ("base", "head"))
            verdict = Verdict.ADDED if head else Verdict.REMOVED
            trial.row = Row(case.name, verdict, base, head, unit=case.unit)
            return
        evidence.base.append(values["base"])
        evidence.head.append(values["head"])
        if is_settled(evidence, self.rule):
            trial.row = self._row(trial)

    def _stopped(self, trial: Trial, error: SideError, cores: list[int]) -> Row:
        """Try the other side alone, since a reader's first question is whose fault it is."""
        case, causes, measured = trial.case, {error.side: error.cause}, {}
        for side in set(trial.sides) - {error.side}:
            alone = {side: Entrant(self.workers[side], case)}
            try:
                values = play(alone, seconds=0, cores=cores, patience=self.budget.patience)
                measured[side] = pooled([values[side]])
            except SideError as other:
                causes[side] = other.cause
        failures = {side: cause for side, cause in causes.items() if isinstance(cause, WorkerError)}
        sides = sorted(failures or causes)
        where = "both sides" if len(sides) == 2 else self._label(sides[0])
        if failures:
            row = failed_row(case.name, where, failures[sides[-1]])
        else:
            reason = str(causes[sides[-1]])
            note = reason if len(sides) == 2 else f"on {where}: {reason}".removesuffix(": ")
            row = Row(case.name, Verdict.SKIPPED, note=note)
        return replace(row, base=measured.get("base"), head=measured.get("head"), unit=case.unit)

    def _label(self, side: str) -> str:
        return self.workers[side].build.revision.label

    def _row(self, trial: Trial) -> Row:
        if trial.row:
            return trial.row
        if not trial.evidence.pairs:
            note = "the time ran out before its turn; raise --budget, or choose cases with -b"
            return Row(trial.case.name, Verdict.INCONCLUSIVE, unit=trial.case.unit, note=note)
        row = assess(trial.evidence, self.rule)
        if row.verdict is not Verdict.INCONCLUSIVE:
            return row
        pairs, needed = row.replicates, pairs_to_settle(trial.evidence, self.rule)
        if needed is None:
            return replace(
                row, note="more time would not settle it, but a larger --min-effect would"
            )
        # Rounded up coarsely, so that cases with like needs share a footnote.
        minutes = 2 ** math.ceil(math.log2(max(self.budget.spent * needed / pairs / 60, 1)))
        return replace(
            row, note=f"about {needed} process pairs should settle it: --budget {minutes}m"
        )


def failed_row(name: str, label: str, error: WorkerError) -> Row:
    return Row(name, Verdict.FAILED, note=f"on {label}: {error}", traceback=error.traceback)
