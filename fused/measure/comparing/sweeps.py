"""Gives every unsettled case one more process pair, sweep after sweep, until time runs out."""

import itertools
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from fused.measure.comparing.advice import advice, budget_to_settle
from fused.measure.comparing.precision import standard_error, useful_error
from fused.measure.comparing.schedule import (
    Budget,
    Trial,
    longest_turns,
    next_sweep,
    seconds_of_turns,
)
from fused.measure.comparing.tensor_memory import with_tensor_memory
from fused.measure.project.settings import Config
from fused.measure.timing.cores import CoreChoice
from fused.measure.timing.timer import TURN_SECONDS
from fused.measure.workers.cases import SuiteCase
from fused.measure.workers.connection import WorkerError, WorkerTimeoutError
from fused.measure.workers.handle import Worker
from fused.measure.workers.pair import PairSide, Rounds, SideError, run_pair
from fused.measure.workers.parents import ForkParents
from fused.measure.workers.restarting import in_new_processes
from fused.perf.comparison.model import Row, Verdict
from fused.perf.comparison.rows import pooled
from fused.perf.comparison.sequential import Evidence, Rule, assess, is_settled
from fused.text.units import higher_is_better

# Told what is happening and, where it is known, the fraction done.
Progress = Callable[[str, float | None], object]

# Resident memory moves by this much with the kernel's batching and the allocator's mood.
_RSS_RESOLUTION = 2**20
_SIDES = ("base", "head")


@dataclass(frozen=True)
class Entry:
    case: SuiteCase
    sides: tuple[str, ...]  # "base", "head" or both: those that have the case


class Sweeper:
    def __init__(
        self,
        workers: Mapping[str, Worker],
        entries: Sequence[Entry],
        budget: Budget,
        rule: Rule,
        progress: Progress,
        parents: ForkParents,
    ) -> None:
        self.workers, self.budget, self.progress = workers, budget, progress
        self.entries = {entry.case.name: entry for entry in entries}
        self.config = workers["head"].build.project.config
        self.trials = [Trial(_no_evidence(entry.case, self.config)) for entry in entries]
        self.rule, self.parents = rule, parents
        self._random = random.Random()
        self._orders = {name: self._random.sample(_SIDES, 2) for name in self.entries}

    def run(self) -> list[Row]:
        self.budget.plan_for(len(self.trials))
        restart_cost, choice = 0.0, CoreChoice(self.workers["head"].threads)
        for sweep in itertools.count():
            chosen = next_sweep(self.trials, self.budget, self.rule, restart_cost)
            if not chosen:
                break
            restart_cost = self._sweep(chosen, sweep, choice)
        enough = budget_to_settle(self.trials, self.rule, self.budget)
        return [self._with_details(trial, enough) for trial in self.trials]

    def _with_details(self, trial: Trial, enough: str) -> Row:
        row, case = trial.row or self._row(trial), self._case(trial)
        if row.verdict is Verdict.INCONCLUSIVE:
            row = replace(row, note=advice(trial.evidence, self.rule, enough))
        base, head = (self.workers[side].details[case.name] for side in ("base", "head"))
        group = head.group or base.group
        row = replace(
            row,
            params={"group": group, **case.params} if group else case.params,
            base=row.base and replace(row.base, extra_info=base.extra_info),
            head=row.head and replace(row.head, extra_info=head.extra_info),
        )
        before, after = ([*filter(None, side.memory)] for side in (base, head))
        decides = case.type == "peakmemory" or self.config.check_memory
        threshold = trial.evidence.min_effect or 0
        return with_tensor_memory(row, before, after, decides=decides, threshold=threshold)

    def _case(self, trial: Trial) -> SuiteCase:
        return self.entries[trial.evidence.name].case

    def _sweep(self, chosen: Sequence[Trial], sweep: int, choice: CoreChoice) -> float:
        """Returns the time that went on starting processes."""
        trials = {trial.evidence.name: trial for trial in self._random.sample(chosen, len(chosen))}
        cases, workers = [*map(self._case, trials.values())], list(self.workers.values())
        total, start = 0.0, self.budget.clock()
        for group in in_new_processes(workers, cases, sweep, self.parents):
            cost, cores = self.budget.clock() - start, choice.cores()
            for trial in (trials[case.name] for case in group):
                if self.budget.allows(trial.evidence.pairs, trial.last_cost):
                    self._report(trial)
                    self._run_pair(trial, cores, cost / len(group))
            total, start = total + cost, self.budget.clock()
        return total

    def _report(self, current: Trial) -> None:
        settled, total = sum(trial.row is not None for trial in self.trials), len(self.trials)
        done = max(settled / total, min(self.budget.spent / self.budget.limit, 1))
        pair, name = current.evidence.pairs + 1, current.evidence.name
        self.progress(f"{settled}/{total} settled; pair {pair}, {name}", done)

    def _run_pair(self, trial: Trial, cores: list[int], restart_share: float) -> None:
        case, evidence = self._case(trial), trial.evidence
        sides = self.entries[case.name].sides
        pair = {side: PairSide(self.workers[side], case) for side in sides}
        seconds = seconds_of_turns(trial, self.budget, len(self.trials), restart_share)
        slow = evidence.pairs > 0 and min(evidence.base[-1] + evidence.head[-1]) > TURN_SECONDS
        wants_more = self._until_precise(trial)
        start, patience = self.budget.clock(), self.budget.patience
        try:
            values = run_pair(
                pair,
                seconds=seconds,
                cores=cores,
                patience=patience,
                slow=slow,
                # By chance alone, one side might go first in all of four pairs and look changed.
                first=self._orders[case.name][evidence.pairs % 2],
                wants_more=wants_more,
            )
        except SideError as error:
            cause = error.cause
            if not (isinstance(cause, WorkerTimeoutError) and cause.seconds == patience):
                trial.row = self._stopped(trial, error, cores)
            elif evidence.pairs:
                trial.row = self._row(trial)
            else:
                cause = WorkerError(f"{cause}, all that --budget allowed", cause.traceback)
                row = failed_row(case.name, self._label(error.side), cause)
                trial.row = replace(row, out_of_time=True)
            self.budget.refund(self.budget.clock() - start)
            return
        if len(values) == 1:
            base, head = (pooled([values[s]]) if s in values else None for s in ("base", "head"))
            verdict = Verdict.ADDED if head else Verdict.REMOVED
            trial.row = Row(case.name, verdict, base, head, unit=case.unit)
            return
        evidence.base.append(values["base"])
        evidence.head.append(values["head"])
        trial.charge(self.budget.clock() - start, self.budget)
        if case.type == "time":
            trial.round_cost = min(values["base"]) + min(values["head"])
        if is_settled(evidence, self.rule):
            trial.row = self._row(trial)

    def _until_precise(self, trial: Trial) -> Callable[[Rounds, float], bool]:
        evidence, longest = trial.evidence, longest_turns(self.budget, len(self.trials))
        if self._case(trial).type != "time" or len(self.entries[evidence.name].sides) == 1:
            return lambda values, spent: False
        min_effect = self.rule.applied_to(evidence).min_effect
        error = useful_error(evidence.base, evidence.head, min_effect)
        return lambda values, spent: spent < longest and standard_error(*values.values()) > error

    def _stopped(self, trial: Trial, error: SideError, cores: list[int]) -> Row:
        """Try the other side alone, since a reader's first question is whose fault it is."""
        case, causes, measured = self._case(trial), {error.side: error.cause}, {}
        for side in set(self.entries[case.name].sides) - {error.side}:
            alone = {side: PairSide(self.workers[side], case)}
            try:
                values = run_pair(alone, seconds=0, cores=cores, patience=self.budget.patience)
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
        evidence = trial.evidence
        if evidence.pairs:
            return assess(evidence, self.rule)
        return Row(evidence.name, Verdict.INCONCLUSIVE, unit=evidence.unit, out_of_time=True)


def _no_evidence(case: SuiteCase, config: Config) -> Evidence:
    stated = case.higher_is_better
    higher = higher_is_better(case.unit) if stated is None else bool(stated)
    resolution = _RSS_RESOLUTION if case.type == "peakmemory" else 0
    return Evidence(
        case.name, case.unit, higher, resolution, min_effect=config.thresholds.effect(case.name)
    )


def failed_row(name: str, label: str, error: WorkerError) -> Row:
    return Row(name, Verdict.FAILED, note=f"on {label}: {error}", traceback=error.traceback)
