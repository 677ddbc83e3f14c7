"""Measures the commits that the store lacks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field

from fused.errors import ExitStatus, IncompleteError
from fused.measure.comparing.sweeps import Progress
from fused.measure.history.store import Store
from fused.measure.machines.jobs import Catalogue, Job, Record, Slot, Status
from fused.measure.machines.local import Deadline, Lab, OutOfTimeError, silent
from fused.measure.project.commits import Commit
from fused.text.units import count

# If this many commits cannot import the suite, the fault is the suite's or the environment's.
_DISCOVERY_TRIES = 5


@dataclass(frozen=True)
class Standing:
    """What is on record for one commit's cases, controls and versions aside."""

    working: tuple[str, ...] = ()
    failures: dict[str, str] = field(default_factory=dict)  # case -> why

    @property
    def is_broken(self) -> bool:
        return bool(self.failures) and not self.working

    def __str__(self) -> str:
        total = len(self.working) + len(self.failures)
        if not self.failures:
            return count(total, "case") if total else "every case was skipped"
        name, why = next(iter(self.failures.items()))
        if self.is_broken:
            return f"broken: {why}".removesuffix(": ")
        return f"{len(self.failures)} of {total} cases failed, first {name}: {why}"


@dataclass
class Tally:
    measured: list[Commit] = field(default_factory=list)
    failed: list[Commit] = field(default_factory=list)  # those measured in which anything failed
    stored: list[Commit] = field(default_factory=list)  # before this run
    left: list[Commit] = field(default_factory=list)  # when the time ran out
    has_values: bool = False  # whether any of the commits has one, from this run or before

    @property
    def exit_status(self) -> ExitStatus:
        is_whole = self.has_values and not self.failed and not self.left
        return ExitStatus.OK if is_whole else ExitStatus.INCOMPLETE

    def __str__(self) -> str:
        parts = [f"{count(len(self.measured), 'commit')} measured"]
        parts += [f"{len(self.failed)} of them with failures"] * bool(self.failed)
        parts += [f"{len(self.left)} left for want of time"] * bool(self.left)
        parts += [f"{len(self.stored)} already"] * bool(self.stored)
        parts += ["no values"] * (not self.has_values)
        return ", ".join(parts)


class Recorder:
    def __init__(
        self, lab: Lab, store: Store, candidates: Sequence[str], bench: Sequence[str] = ()
    ) -> None:
        """The first of the `candidates` that imports the suite says which cases there are."""
        self._lab, self._store = lab, store
        self.series = lab.series()
        self.catalogue = _discover(lab, candidates)
        self.slots = self.catalogue.select(bench)
        self._judged = {slot.case.name for slot in self.slots if slot.is_judged}
        store.describe_benchmarks(self.catalogue.benchmarks, complete=not self.catalogue.broken)

    def record(
        self,
        commits: Sequence[Commit],
        deadline: Deadline,
        *,
        retry: bool = False,
        progress: Progress = silent,
        on_stored: Callable[[Commit, Record], object] = lambda commit, record: None,
    ) -> Tally:
        """Measure in the given order. `retry` gives the cases that failed another try."""
        tally, by_hash = Tally(), {commit.hash: commit for commit in commits}
        due: list[Commit] = []
        for commit in commits:
            (due if self._due(commit, retry) else tally.stored).append(commit)

        def jobs() -> Iterator[Job]:
            for commit in due:
                # Asked again, since another run may have measured it meanwhile.
                if slots := self._due(commit, retry):
                    yield Job(commit.hash, slots)
                else:
                    tally.stored.append(commit)

        def report(what: str, fraction: float | None) -> None:
            done = len(tally.measured)
            progress(f"commit {done + 1}/{len(due)}: {what}", (done + (fraction or 0)) / len(due))

        if due:
            records = self._lab.measure(jobs(), deadline, report)
            with suppress(OutOfTimeError), closing(records):
                for record in records:
                    commit = by_hash[record.commit]
                    self._store.add(record, commit.time)
                    tally.measured.append(commit)
                    if any(outcome.status == "failed" for outcome in record.outcomes):
                        tally.failed.append(commit)
                    on_stored(commit, record)
        done = {*tally.measured, *tally.stored}
        tally.left = [commit for commit in due if commit not in done]
        tally.has_values = any(self.standing(commit).working for commit in commits)
        return tally

    def standing(self, commit: Commit) -> Standing:
        judged = {
            name: state for name, state in self._states(commit).items() if name in self._judged
        }
        return Standing(
            tuple(name for name, (status, _) in judged.items() if status == "ok"),
            {name: note for name, (status, note) in judged.items() if status == "failed"},
        )

    def _due(self, commit: Commit, retry: bool) -> tuple[Slot, ...]:
        states = self._states(commit).items()
        done = {name for name, (status, _) in states if not (retry and status == "failed")}
        return tuple(slot for slot in self.slots if slot.case.name not in done)

    def _states(self, commit: Commit) -> dict[str, tuple[Status, str]]:
        """Of the cases that have been run: on a cluster, by any kind of its machines."""
        states: dict[str, tuple[Status, str]] = {}
        for file in filter(None, (self._store.read(each, commit.hash) for each in self.series)):
            for slot in self.slots:
                status = file.status(slot)
                if status == "ok" or (status and slot.case.name not in states):
                    states[slot.case.name] = status, file.note(slot)
        return states


def _discover(lab: Lab, candidates: Sequence[str]) -> Catalogue:
    tried = list(dict.fromkeys(candidates))[:_DISCOVERY_TRIES]
    catalogues = []
    for commit in tried:
        catalogues.append(catalogue := lab.discover(commit))
        if not catalogue.broken:
            break
    best = max(catalogues, key=lambda catalogue: len(catalogue.slots))
    if best.slots:
        return best
    if not best.broken:
        raise IncompleteError("the suite has no benchmarks; their names start with time_ or track_")
    part, why = next(iter(best.broken.items()))
    raise IncompleteError(
        f"the benchmarks load on none of the commits tried ({', '.join(c[:8] for c in tried)}), "
        f"so nothing was stored. On the first, {part}: {why}"
    )
