"""Judges the contenders' results against the base's, on one set of values after another."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fused.checking import arrays
from fused.checking.closeness import (
    FEW,
    TOLERANCE,
    Reference,
    compare_results,
    have_moved,
    typical_size,
)
from fused.checking.results import (
    IncomparableError,
    Labelled,
    Outcome,
    Parts,
    are_identical,
    is_tensor,
    parts_of,
    proves_nothing,
)
from fused.harness.racing.arguments import Draw
from fused.harness.racing.captured import Guard, captured_by
from fused.harness.racing.entrants import Entrant, PreparedRace
from fused.measure.timing.meter import REAL
from fused.measure.timing.timer import Stopwatch
from fused.perf.comparison.model import Check

_AGREES = Outcome(Check.AGREES)
_RANKS = (Check.AGREES, Check.UNCHECKED, Check.DIFFERS)
_PEER_TOLERANCE = 1e-3
_REPEATS, _LAST_DRAWS = 2, 3
_NUDGES, _MOST_NUDGES, _NUDGING_SECONDS = 8, 48, 1.0
_ADVICE = "let `inputs` make values that change the result from call to call"


@dataclass(frozen=True)
class Seen:
    """What one call did."""

    parts: Parts | str  # text where they cannot be compared
    written: tuple[str, ...]  # the arguments that it changed, which are among the parts
    returned: object  # While it is held, nobody is handed its memory with the answer still in it.
    seconds: float = 0


class Referee:
    """An outcome only ever gets worse."""

    def __init__(self, race: PreparedRace, base: Entrant, stopwatch: Stopwatch) -> None:
        """`stopwatch` returns once a call's work is done."""
        self.arguments, self.base = race.arguments, race.judge
        self.entrants = {self.base: base}
        self.outcomes: dict[str, Outcome] = {}
        self.writers: list[str] = []  # who changed the arguments
        self._race, self._stopwatch = race, stopwatch
        self._gradient_names: dict[str, dict[str, str | None]] = {}
        self._unpaired: dict[str, set[str]] = {}
        self._sizes: dict[str, list[float]] = defaultdict(list)
        self._passed: dict[str, Parts] = {}  # on the present values
        self._was_varied = self._has_moved = False
        if race.case.backward:
            self._pair_gradients(self.base)
        leaves = arrays.leaves_of(self.arguments.in_use)
        passed = set(map(id, leaves))
        held = captured_by(self.arguments.in_use) | captured_by(race.base)
        self._has_tensors = any(map(is_tensor, (*leaves, *held.values())))
        self._guard = Guard({name: each for name, each in held.items() if id(each) not in passed})
        self._first = self.observe(self.base)
        self._guard.release_changed()
        self._expect(self._first)

    @property
    def undecided(self) -> list[str]:
        """Those whose further calls are worth a look."""
        return [name for name, found in self.outcomes.items() if found.check is Check.AGREES]

    @property
    def elements_read(self) -> int:
        """In the result or in the arguments, which are looked at for writes, whichever has more."""
        parts = {} if isinstance(self._first.parts, str) else self._first.parts
        given = sum(math.prod(each.shape) for each in self.arguments.first.values)
        return max(given, sum(part.values.size for part in parts.values() if part))

    def admit(self, name: str, entrant: Entrant) -> None:
        """Its first call. If that raises, it has no part in the race."""
        self.entrants[name] = entrant
        try:
            is_rearranged = self._race.case.backward and self._pair_gradients(name)
            seen = self.observe(name)
        except BaseException:
            del self.entrants[name]
            self.arguments.restore()
            raise
        finally:
            changed = self._guard.restore()
        self.outcomes[name] = _AGREES
        if changed:
            self.rule(
                name, Check.DIFFERS, f"{name} writes to {changed[0]}, and {self.base} does not"
            )
        self._rule(name, self._verdict(name, seen))
        if is_rearranged:
            self.rule(
                name, Check.UNCHECKED, f"{name}'s parameters cannot be paired with {self.base}'s"
            )
        mine = seen.returned
        is_own = not any(mine is each for each in self.arguments.in_use)  # Those are put back.
        if mine is self._first.returned and is_own and (is_tensor(mine) or arrays.is_array(mine)):
            self.rule(name, Check.UNCHECKED, f"{name} and {self.base} return the same buffer")

    def try_new_values(self) -> dict[str, float]:
        """One call of each, on values that nobody has seen. Returns the seconds that each took."""
        if not (names := self.undecided):
            return {}
        draw = self.arguments.new_draw()
        if draw and draw.is_derived:
            return self._try_derived(names, draw)
        seen = self._call_all(names, draw or self.arguments.current)
        self._was_varied |= draw is not None
        for name in names:
            self.judge(name, seen[name], "on new values, " if draw else "on a later call, ")
        return {name: seen[name].seconds for name in names} if draw else {}

    def judge(self, name: str, seen: Seen, when: str) -> None:
        """A call after its first, which could be compared."""
        outcome = self._verdict(name, seen, is_first=False)
        self._rule(name, replace(outcome, why=when + outcome.why))

    def rule(self, name: str, check: Check, why: str) -> None:
        self._rule(name, Outcome(check, why))

    def conclude(self) -> None:
        """Call it after the last check."""
        # A mean over many random values hardly moves, and a single number may stay by chance.
        for _ in range(_LAST_DRAWS):
            if self.undecided and not self._has_moved and (draw := self.arguments.derived_draw()):
                self._try_derived(self.undecided, draw)
        parts = self._first.parts
        nothing = "" if self._has_moved or isinstance(parts, str) else proves_nothing(parts)
        if self._was_varied and not self._has_moved:
            nothing = nothing or "the same result whatever their values"
        changed = self.restore_captured()
        for name in self.outcomes:
            if changed:
                self.rule(name, Check.DIFFERS, f"{changed[0]} was written to during the race")
            if nothing:
                self.rule(name, Check.UNCHECKED, f"on these inputs {self.base} gives {nothing}")

    def restore_captured(self) -> list[str]:
        return self._guard.restore()

    def load(self, draw: Draw) -> None:
        self.arguments.load(draw)
        for entrant in self.entrants.values() if self._race.case.backward else ():
            entrant.call.follow(draw.number)  # type: ignore[attr-defined]

    def observe(self, name: str, call: Callable[[], object] | None = None) -> Seen:
        entrant, kept = self.entrants[name], []
        function = call or entrant.call
        with entrant.turn():
            seconds = self._stopwatch(lambda: kept.append(function()), 1)
        return replace(self.read(name, kept[0]), seconds=seconds)

    def read(self, name: str, returned: object) -> Seen:
        """Copies what a call has just left, and puts the arguments back."""
        entrant: Any = self.entrants[name]
        if self._race.case.backward:
            whole = entrant.call.labelled(returned, self._gradient_names[name])
        else:
            whole = Labelled(result=entrant.outputs(returned))
        written = self.arguments.changed()
        whole |= {f"{label}, after the call,": array for label, array in written.items()}
        parts: Parts | str
        try:
            parts = parts_of(whole)
        except IncomparableError as reason:
            parts = str(reason)
        if written:
            self.arguments.restore()
            self.writers += [] if name in self.writers else [name]
        return Seen(parts, tuple(written), returned)

    def _rule(self, name: str, outcome: Outcome) -> None:
        if _RANKS.index(outcome.check) > _RANKS.index(self.outcomes[name].check):
            self.outcomes[name] = outcome

    def _pair_gradients(self, name: str) -> bool:
        """Whether it keeps parameters in another form, whose gradients are then left out."""
        from fused.harness.racing.gradients import counterparts

        calls: list[Any] = [self.entrants[each].call for each in (self.base, name)]
        self._gradient_names[name], is_rearranged = counterparts(*calls)
        if is_rearranged:
            lacking = (label for label, own in self._gradient_names[name].items() if own is None)
            self._unpaired[name] = {f"gradient of {label}" for label in lacking}
        return is_rearranged

    def _call_all(self, names: list[str], draw: Draw) -> dict[str, Seen]:
        """The base goes last, so that the answer is nowhere in memory for the others to find."""
        self.load(draw)
        seen = {name: self.observe(name) for name in (*names, self.base)}
        self._expect(seen[self.base])
        return seen

    def _expect(self, wanted: Seen) -> None:
        self._wanted, self._passed = wanted, {}
        self._exact: Parts | None = None
        if isinstance(wanted.parts, str) or isinstance(first := self._first.parts, str):
            return
        for label, part in wanted.parts.items():
            if part and part.is_numeric and part.values.size < FEW:
                self._sizes[label].append(typical_size(part.values))
        if not self._has_moved and wanted is not self._first:
            self._has_moved = have_moved(wanted.parts, first)

    def _try_derived(self, names: list[str], draw: Draw) -> dict[str, float]:
        """Such values may be no valid input, so only an answer that was remembered is wrong."""
        seen: dict[str, Seen] = {}
        doubtful = names
        with suppress(Exception):
            seen = self._call_all(names, draw)
            self._was_varied = True
            verdicts = {name: self._verdict(name, seen[name], is_first=False) for name in names}
            doubtful = [name for name in names if verdicts[name].check is not Check.AGREES]
            for name in (each for each in doubtful if self._remembers(each, seen[each])):
                self.rule(name, Check.DIFFERS, f"on new values, {name} gives an earlier result")
        self.arguments.restore()
        self.load(self.arguments.first)
        self._expect(self._first)
        for name in doubtful:
            self.judge(name, self.observe(name), "on a later call, ")
        if not (doubtful := [name for name in doubtful if name in self.undecided]):
            return {name: each.seconds for name, each in seen.items()}
        self.arguments.derive_more_gently()
        if gentler := self.arguments.derived_draw():
            return self._try_derived(self.undecided, gentler)
        for name in doubtful:
            why = f"{name} agrees on the given values, but not on scaled ones; {_ADVICE}"
            self.rule(name, Check.UNCHECKED, why)
        return {}

    def _remembers(self, name: str, seen: Seen) -> bool:
        """As opposed to reading the same data from another argument, which did not change."""
        first = self._first.parts
        if isinstance(seen.parts, str) or isinstance(first, str):
            return False
        if (
            compare_results(self._aligned(name, seen.parts, first), self._reference(first))
            != _AGREES
        ):
            return False
        leaves = arrays.leaves_of(self.arguments.in_use)
        if sum(is_tensor(each) or arrays.is_array(each) for each in leaves) == 1:
            return True
        if name not in self._race.contenders or self._race.case.backward:
            return False
        elsewhere = arrays.map_arrays(self.arguments.passed, arrays.copy_of)
        moved = self.observe(name, partial(self._race.contenders[name], *elsewhere))
        return self._verdict(name, moved) == _AGREES

    def _verdict(self, name: str, seen: Seen, is_first: bool = True) -> Outcome:
        base, wanted = self.base, self._wanted
        if extra := [label for label in seen.written if label not in wanted.written]:
            return Outcome(Check.DIFFERS, f"{name} writes to {extra[0]}, and {base} does not")
        if spared := [label for label in wanted.written if label not in seen.written]:
            return Outcome(Check.DIFFERS, f"{name} does not write to {spared[0]}, and {base} does")
        if isinstance(wanted.parts, str):
            return Outcome(Check.UNCHECKED, f"{base} returns {wanted.parts}")
        # What could be compared at first and no longer can is another result.
        unlike = Check.UNCHECKED if is_first else Check.DIFFERS
        if isinstance(seen.parts, str):
            return Outcome(unlike, f"{name} returns {seen.parts}")
        got = self._aligned(name, seen.parts, wanted.parts)
        if name in self._passed and are_identical(got, self._passed[name]):
            return _AGREES
        reference = self._reference(wanted.parts)
        is_excused = name not in self._race.contenders and _is_near_for_a_peer(got, reference)
        outcome = _AGREES if is_excused else self._compare(got, reference)
        if outcome.check is Check.AGREES:
            self._passed[name] = got
            return outcome
        if outcome.check is Check.UNCHECKED:
            return Outcome(unlike, f"{name} against {base}: {outcome.why}")
        if not self._repeats(wanted.parts):
            return Outcome(Check.UNCHECKED, f"{base} gives another result on every call")
        return Outcome(Check.DIFFERS, f"{name}'s {outcome.why}")

    def _aligned(self, name: str, got: Parts, wanted: Parts) -> Parts:
        if self.entrants[name].is_flat and len(got) == len(wanted):
            return dict(zip(wanted, got.values(), strict=True))
        return got | {label: wanted[label] for label in self._unpaired.get(name, ())}

    def _reference(self, parts: Parts) -> Reference:
        typical = {label: statistics.median(sizes) for label, sizes in self._sizes.items()}
        return Reference(parts, self._race.definition.tolerance, typical, self._exact)

    def _compare(self, got: Parts, reference: Reference) -> Outcome:
        """Each closer look costs calls of the base, and so is taken only where it is needed."""
        outcome = compare_results(got, reference)
        if outcome.check is Check.DIFFERS and self._exact is None:
            self._exact = self._in_float64()
            reference = replace(reference, exact=self._exact)
            outcome = compare_results(got, reference) if self._exact else outcome
        if (
            outcome.check is Check.DIFFERS
            and not outcome.is_gross
            and self._repeats(reference.parts)
        ):
            # A nudge tips any one tie with a chance of about a third, so it takes many to be sure.
            nudged: list[Parts] = []
            started = REAL.process_cpu()
            while outcome.check is Check.DIFFERS and (more := self._nudged()):
                nudged += more
                outcome = compare_results(got, replace(reference, nudged=nudged))
                if len(nudged) >= _MOST_NUDGES or REAL.process_cpu() - started > _NUDGING_SECONDS:
                    break
        return outcome

    def _repeats(self, wanted: Parts) -> bool:
        again = (self.observe(self.base).parts for _ in range(_REPEATS))
        reference = Reference(wanted)
        return all(
            not isinstance(p, str) and compare_results(p, reference) == _AGREES for p in again
        )

    def _in_float64(self) -> Parts:
        """Empty for the many bases that have no such form."""
        if not self._has_tensors:
            return {}
        from fused.checking.float64 import in_float64

        wide = in_float64(self._race.base)
        call: Any = self.entrants[self.base].call
        with suppress(Exception):
            is_backward = self._race.case.backward
            call = partial(call, wide) if is_backward else partial(wide, *self.arguments.passed)
            exact = self.observe(self.base, call).parts
            return {} if isinstance(exact, str) else exact
        return {}

    def _nudged(self) -> list[Parts]:
        present, found = self.arguments.current, []
        with suppress(Exception):  # The base may refuse them.
            for _ in range(_NUDGES if any(map(arrays.is_floating, present.values)) else 0):
                self.arguments.load(self.arguments.nudged())
                found.append(self.observe(self.base).parts)
                self.arguments.load(present)
        self.arguments.load(present)
        return [each for each in found if not isinstance(each, str)]


def _is_near_for_a_peer(got: Parts, reference: Reference) -> bool:
    """One that we set up may trade accuracy for speed. To drop it would flatter the challenger."""
    dtypes = [part.dtype for part in reference.parts.values() if part]
    if reference.tolerance is not None or any(each not in TOLERANCE for each in dtypes):
        return False
    tolerance = max(_PEER_TOLERANCE, *map(TOLERANCE.__getitem__, dtypes))
    return compare_results(got, replace(reference, tolerance=tolerance)) == _AGREES
