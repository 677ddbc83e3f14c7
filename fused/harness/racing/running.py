"""Runs the cases of a race, and gathers them as a comparison."""

import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING

from fused.errors import UsageError
from fused.harness.racing.audit import Audit
from fused.harness.racing.definition import COMPILE, ONNX, Definition, RaceCase
from fused.harness.racing.entrants import Entrant, PreparedRace, build_peers, reason_of
from fused.harness.racing.referee import Referee
from fused.harness.racing.surroundings import Functions, OtherThreads
from fused.harness.racing.turns import noise_warning, time_implementations
from fused.machine import Machine, describe_machine
from fused.measure.timing.memory import MemoryUse, recording_allocations
from fused.measure.timing.meter import REAL
from fused.measure.timing.timer import Call, Stopwatch, wall_clock
from fused.perf.comparison.comparison import Comparison
from fused.perf.comparison.model import (
    COPY,
    DEFAULT_CONFIDENCE,
    Check,
    Kind,
    Memory,
    Peer,
    Row,
    Side,
    Verdict,
)
from fused.perf.comparison.paired import stretches
from fused.perf.comparison.rows import paired_row

if TYPE_CHECKING:
    from fused.harness.racing.hard_values import HardValues

Progress = Callable[[str, float], None]


def run_race(definition: Definition, progress: Progress) -> Comparison:
    return run_races([definition], progress, raises=True)


def run_races(definitions: Sequence[Definition], progress: Progress, raises: bool) -> Comparison:
    def measure(definition: Definition, case: RaceCase, hard: "HardValues | None") -> Row:
        row = race_row(race := PreparedRace(definition, case))
        if hard and row.check is Check.AGREES:
            hard.consider(race)
        return row

    hards = [_hard_values(each) for each in definitions]
    cases = [
        (
            replace(case, name=case.name or f"{each.base} vs {each.head}"),
            partial(measure, each, case, hard),
        )
        for each, hard in zip(definitions, hards, strict=True)
        for case in each.cases
    ]
    table = comparison_of(
        measure_rows(cases, progress, raises),
        Side(common_name((each.base for each in definitions), "baseline")),
        Side(common_name((each.head for each in definitions), "challenger")),
        [note for hard in hards if hard for note in hard.notes(_setting)],
    )
    return replace(table, min_effect=definitions[-1].min_effect)


def measure_rows(
    cases: Sequence[tuple[RaceCase, Callable[[], Row]]], progress: Progress, raises: bool = False
) -> list[Row]:
    """A case that fails costs no other, and an interrupt keeps what was measured.

    `raises` lets an interrupt through, and an error in the first case, which may well be in all.
    """
    rows: list[Row] = []
    for done, (case, measure) in enumerate(cases):
        try:
            progress(case.name, done / len(cases))
            with _setting(case):
                row = measure()
        except KeyboardInterrupt:
            if raises:
                raise
            note = f"interrupted; {len(cases) - done} of {len(cases)} cases were not measured"
            return [*rows, Row(case.name, Verdict.FAILED, note=note)]
        except Exception as error:
            if raises and not rows:
                raise
            trace = "" if isinstance(error, UsageError) else traceback.format_exc()
            row = Row("", Verdict.FAILED, note=reason_of(error), traceback=trace)
        rows.append(replace(row, name=case.name, params=case.params))
    return rows


def comparison_of(rows: Sequence[Row], base: Side, head: Side, notes: Iterable[str]) -> Comparison:
    return Comparison(
        Kind.IMPLEMENTATIONS,
        base,
        head,
        tuple(rows),
        _machine(),
        notes=(*noise_warning([row for row in rows if not row.differs]), *notes),
        date=datetime.now(UTC).isoformat(timespec="seconds"),
    )


def common_name(names: Iterable[str], otherwise: str) -> str:
    distinct = set(names)
    return distinct.pop() if len(distinct) == 1 else otherwise


def _hard_values(definition: Definition) -> "HardValues | None":
    if not (definition.check and definition.hard_values and "torch" in sys.modules):
        return None
    from fused.harness.racing.hard_values import HardValues

    return HardValues(definition, lambda race: _stopwatch(race, OtherThreads()))


@contextmanager
def _setting(case: RaceCase) -> Iterator[None]:
    with ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            from fused.harness.allocator import one_allocator

            stack.enter_context(one_allocator())
            stack.enter_context(case.modes())
            if case.backward:
                stack.enter_context(torch.inference_mode(False))
                stack.enter_context(torch.enable_grad())
        yield


def race_row(race: PreparedRace) -> Row:
    """Checks and times one case."""
    definition = race.definition
    if not definition.check:
        ready, absent = _admit(race, race.bind(race.judge, race.base), None)
        memory = _memory(race, ready)
        rounds = time_implementations(ready, definition.seconds, wall_clock(race.synchronizer()))
        return _tabulate(race, ready, rounds, memory, absent)
    functions, threads = Functions(), OtherThreads()
    stopwatch = _stopwatch(race, threads)
    with ExitStack() as stack:
        stack.callback(functions.restore)
        started = REAL.now()
        base = race.bind(race.judge, race.base)
        referee = Referee(race, base, stopwatch)
        stack.callback(referee.restore_captured)
        first_seconds = REAL.now() - started
        ready, absent = _admit(race, base, referee)
        memory = _memory(race, ready)
        threads.wait()
        race.arguments.restore()
        clock = race.kernel_clock
        audit = Audit(referee, clock or stopwatch, 2 * first_seconds, is_single=bool(clock))
        timed = partial(time_implementations, audit.entrants(ready), definition.seconds)
        if audit.finish(rounds := timed(audit.stopwatch)):
            audit.finish(rounds := timed(audit.stopwatch))
        if clock:  # They come as floors: no loop of calls can run faster than its launches.
            sides = {name: ready[name] for name in (definition.base, definition.head)}
            rounds |= clock.launches(sides, len(rounds[definition.head]))
        replaced = functions.restore()
        referee.conclude()
    for name in referee.outcomes:
        if replaced:
            referee.rule(name, Check.DIFFERS, f"{replaced[0]} was replaced during the race")
        if threads.never_rests:
            referee.rule(name, Check.UNCHECKED, "a thread that began in the race never finished")
    row = _tabulate(race, ready, rounds, memory, absent)
    return _with_outcomes(row, referee, definition, audit.remembering)


def _admit(
    race: PreparedRace, base: Entrant, referee: Referee | None
) -> tuple[dict[str, Entrant], list[Peer]]:
    """Makes each one's first call. Returns those to time, and the peers that do not run."""
    definition = race.definition

    def admit(name: str, build: Callable[[], Entrant]) -> Entrant:
        entrant = build()
        if referee and entrant.outputs:
            referee.admit(name, entrant)
        else:
            entrant.call()
        return entrant

    if referee is None:
        base.call()
    ready = {
        name: base if name == race.judge else admit(name, partial(race.bind, name, function))
        for name, function in race.contenders.items()
    }
    names = (name for name in definition.peers if not (name == ONNX and race.case.backward))
    builders = {name: partial(_peer, race, name) for name in names} | dict(race.own_peers)
    peers, absent = build_peers(
        {name: partial(admit, name, build) for name, build in builders.items() if name not in ready}
    )
    if definition.bandwidth and COPY not in ready:
        peers[COPY] = _copy(race)
    return ready | peers, absent


def _tabulate(
    race: PreparedRace,
    ready: Mapping[str, Entrant],
    rounds: Mapping[str, list[float]],
    memory: dict[str, Memory],
    absent: list[Peer],
) -> Row:
    definition = race.definition
    rivals = {name for name, each in ready.items() if each.outputs and name not in race.stages}
    row = paired_row(
        "",
        {name: stretches(times) for name, times in rounds.items()},
        base=definition.base,
        head=definition.head,
        memory=memory,
        floors=rounds.keys() - rivals,
        alpha=(1 - DEFAULT_CONFIDENCE) / len(definition.cases),
        min_effect=definition.min_effect,
    )
    return replace(row, peers=(*row.peers, *absent), bytes_moved=race.bytes_moved)


def _with_outcomes(
    row: Row, referee: Referee, definition: Definition, remembering: list[str]
) -> Row:
    peers = tuple(
        replace(peer, check=found.check, note=found.why)
        if (found := referee.outcomes.get(peer.name))
        else peer
        for peer in row.peers
    )
    head = definition.head
    outcome = referee.outcomes[head]
    # A base has an outcome where another is the judge, and a ratio to a wrong one means nothing.
    if (of_base := referee.outcomes.get(definition.base)) and of_base.check is Check.DIFFERS:
        outcome = outcome if outcome.check is Check.DIFFERS else of_base
    notes = [outcome.why]
    if referee.writers and (outcome.check is not Check.DIFFERS or referee.writers != [head]):
        notes.append(f"{referee.writers[0]} writes to its inputs, so each call is timed alone")
    if remembering:
        notes.append(
            f"{remembering[0]} is faster on values that it has seen, "
            "so each call is timed alone, on new ones"
        )
    if outcome.check is Check.DIFFERS and row.verdict is Verdict.FASTER:
        row = replace(row, verdict=Verdict.INCONCLUSIVE)
    return replace(row, peers=peers, check=outcome.check, note="; ".join(filter(None, notes)))


def _peer(race: PreparedRace, name: str) -> Entrant:
    from fused.harness.racing import peers

    if name == COMPILE:
        return race.bind(name, peers.compiled(race.base))
    return peers.onnx_runtime(race.base, race.arguments.passed)


def _copy(race: PreparedRace) -> Entrant:
    """The ceiling: a plain copy of as many bytes, which fits the same level of cache."""
    from fused.benchmarks.peers import copy_floor
    from fused.harness.racing.tensors import bytes_moved, tensors_in

    arguments = race.arguments.passed
    if not (tensors := tensors_in(arguments)):
        raise UsageError("race: bandwidth needs `inputs` to give the contenders their tensors")
    race.bytes_moved = bytes_moved(arguments, race.base(*arguments), race.case.backward)
    return Entrant(copy_floor(race.bytes_moved, tensors[0].device).call, outputs=None)


def _memory(race: PreparedRace, ready: Mapping[str, Entrant]) -> dict[str, Memory]:
    """Empty where nobody makes a tensor, or torch's profiler is in use and so cannot count."""
    if "torch" not in sys.modules:
        return {}
    try:
        uses = {name: _own_memory(ready[name]) for name in race.contenders}
    except RuntimeError:  # If the error is a contender's own, timing it raises it again.
        return {}
    if not any(use.allocations for use in uses.values()):
        return {}
    return {
        name: Memory(use.peak_bytes, use.allocations, ready[name].held_bytes())
        for name, use in uses.items()
    }


def _own_memory(entrant: Entrant) -> MemoryUse:
    """Freeing what an earlier call left, such as gradients, does not lower this one's peak."""
    with entrant.turn(), recording_allocations() as changes:
        # It holds off the collector, which would free tensors by chance.
        wall_clock()(entrant.call, 1)
    live: Counter[int] = Counter()
    own = []
    for change in changes:
        if change > 0 or live[-change]:
            live[abs(change)] += 1 if change > 0 else -1
            own.append(change)
    return MemoryUse.of(own)


def _stopwatch(race: PreparedRace, threads: OtherThreads) -> Stopwatch:
    """It counts what the calls leave to other threads, and undoes a change to torch's own."""
    torch = sys.modules.get("torch")
    workers = torch.get_num_threads() if torch else 0

    def stopwatch(call: Call, number: int) -> float:
        # Found anew each time, since a contender's first call may be what starts CUDA.
        seconds = wall_clock(race.synchronizer())(call, number) + threads.wait()
        if torch and torch.get_num_threads() != workers:
            torch.set_num_threads(workers)
        return seconds

    return stopwatch


def _machine() -> Machine:
    if (torch := sys.modules.get("torch")) is None:
        return describe_machine()
    return describe_machine(
        threads=torch.get_num_threads(),
        device=torch.cuda.get_device_name() if torch.cuda.is_initialized() else None,
        versions={"torch": str(torch.__version__)},
    )
