"""Runs the cases of a race, and gathers them as a comparison."""

import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING

from fused.errors import FusedError, UsageError, summary
from fused.harness.racing.audit import Audit
from fused.harness.racing.definition import COMPILE, ONNX, Definition, RaceCase
from fused.harness.racing.entrants import Entrant, PreparedRace
from fused.harness.racing.referee import Referee
from fused.harness.racing.surroundings import Functions, OtherThreads
from fused.harness.turns import noise_warning, time_implementations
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


def run_race(definition: Definition, progress: Progress, raises: bool = True) -> Comparison:
    """With `raises`, an error in the first case is raised, since it is likely to be in all."""
    rows: list[Row] = []
    hard = _hard_values(definition)
    for done, case in enumerate(definition.cases):
        name = case.name or f"{definition.base} vs {definition.head}"
        progress(name, done / len(definition.cases))
        try:
            with _setting(case):
                race = PreparedRace(definition, case)
                row = _row(race)
            if hard and row.check is Check.AGREES:
                hard.consider(race)
            del race
        except Exception as error:
            # A size that runs out of memory should not cost the sizes before it.
            if raises and not rows:
                raise
            trace = "" if isinstance(error, UsageError) else traceback.format_exc()
            row = Row(name, Verdict.FAILED, note=_reason(error), traceback=trace)
        rows.append(replace(row, name=name, params=case.params))
    notes = list(noise_warning([row for row in rows if row.check is not Check.DIFFERS]))
    notes += hard.notes(_setting) if hard else ()
    return Comparison(
        Kind.IMPLEMENTATIONS,
        Side(definition.base),
        Side(definition.head),
        tuple(rows),
        _machine(),
        definition.min_effect,
        notes=tuple(notes),
        date=datetime.now(UTC).isoformat(timespec="seconds"),
    )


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


def _row(race: PreparedRace) -> Row:
    definition = race.definition
    if not definition.check:
        ready, absent = _admit(race, race.bind(definition.base, race.base), None)
        memory = _memory(race, ready)
        floors, moved = _add_copy(race, ready)
        rounds = time_implementations(ready, definition.seconds, wall_clock(race.synchronizer()))
        return _tabulate(race, rounds, memory, floors, moved, absent)
    functions, threads = Functions(), OtherThreads()
    stopwatch = _stopwatch(race, threads)
    with ExitStack() as stack:
        stack.callback(functions.restore)
        started = REAL.now()
        base = race.bind(definition.base, race.base)
        referee = Referee(race, base, stopwatch)
        stack.callback(referee.restore_captured)
        first_seconds = REAL.now() - started
        ready, absent = _admit(race, base, referee)
        memory = _memory(race, ready)
        floors, moved = _add_copy(race, ready)
        threads.wait()
        race.arguments.restore()
        audit = Audit(referee, stopwatch, 2 * first_seconds)
        timed = partial(time_implementations, audit.entrants(ready), definition.seconds)
        if audit.finish(rounds := timed(audit.stopwatch)):
            audit.finish(rounds := timed(audit.stopwatch))
        replaced = functions.restore()
        referee.conclude()
    for name in referee.outcomes:
        if replaced:
            referee.rule(name, Check.DIFFERS, f"{replaced[0]} was replaced during the race")
        if threads.never_rests:
            referee.rule(name, Check.UNCHECKED, "a thread that began in the race never finished")
    row = _tabulate(race, rounds, memory, floors, moved, absent)
    return _with_outcomes(row, referee, definition.head, audit.remembering)


def _admit(
    race: PreparedRace, base: Entrant, referee: Referee | None
) -> tuple[dict[str, Entrant], list[Peer]]:
    """Makes each one's first call. Returns those that run, and the peers that do not."""
    definition = race.definition
    ready, absent = {definition.base: base}, []

    def admit(name: str, entrant: Entrant) -> None:
        if referee:
            referee.admit(name, entrant)
        else:
            entrant.call()
        ready[name] = entrant

    if referee is None:
        base.call()
    for name, function in list(race.contenders.items())[1:]:
        admit(name, race.bind(name, function))
    for name in definition.peers:
        if name in ready or (name == ONNX and race.case.backward):
            continue
        try:
            admit(name, _peer(race, name))
        except Exception as error:
            absent.append(Peer(name, note=f"{name} did not run: {_reason(error)}"))
    return ready, absent


def _tabulate(
    race: PreparedRace,
    rounds: Mapping[str, list[float]],
    memory: dict[str, Memory],
    floors: list[str],
    moved: int | None,
    absent: list[Peer],
) -> Row:
    definition = race.definition
    row = paired_row(
        "",
        {name: stretches(times) for name, times in rounds.items()},
        base=definition.base,
        head=definition.head,
        memory=memory,
        floors=floors,
        alpha=(1 - DEFAULT_CONFIDENCE) / len(definition.cases),
        min_effect=definition.min_effect,
    )
    return replace(row, peers=(*row.peers, *absent), bytes_moved=moved)


def _with_outcomes(row: Row, referee: Referee, head: str, remembering: list[str]) -> Row:
    peers = tuple(
        replace(peer, check=found.check, note=found.why)
        if (found := referee.outcomes.get(peer.name))
        else peer
        for peer in row.peers
    )
    outcome = referee.outcomes[head]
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


def _add_copy(race: PreparedRace, ready: dict[str, Entrant]) -> tuple[list[str], int | None]:
    """The ceiling: a plain copy of as many bytes, which fits the same level of cache."""
    if not race.definition.bandwidth or COPY in ready:
        return [], None
    from fused.benchmarks.peers import copy_floor
    from fused.harness.racing.tensors import bytes_moved, tensors_in

    arguments = race.arguments.passed
    if not (tensors := tensors_in(arguments)):
        raise UsageError("race: bandwidth needs `inputs` to give the contenders their tensors")
    moved = bytes_moved(arguments, race.base(*arguments), race.case.backward)
    ready[COPY] = Entrant(copy_floor(moved, tensors[0].device).call)
    return [COPY], moved


def _memory(race: PreparedRace, ready: Mapping[str, Entrant]) -> dict[str, Memory]:
    """Empty where nobody makes a tensor, or torch's profiler is in use and so cannot count."""
    if "torch" not in sys.modules:
        return {}
    try:
        uses = {name: _own_memory(ready[name].call) for name in race.contenders}
    except RuntimeError:  # If the error is a contender's own, timing it raises it again.
        return {}
    if not any(use.allocations for use in uses.values()):
        return {}
    return {name: Memory(use.peak_bytes, use.allocations) for name, use in uses.items()}


def _own_memory(call: Call) -> MemoryUse:
    """Freeing what an earlier call left, such as gradients, does not lower this one's peak."""
    with recording_allocations() as changes:
        wall_clock()(call, 1)  # It holds off the collector, which would free tensors by chance.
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


def _reason(error: Exception) -> str:
    return str(error).partition("\n")[0] if isinstance(error, FusedError) else summary(error)
