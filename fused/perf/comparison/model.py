"""What a comparison is made of, as plain data. The fields are also its JSON format."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from fused.checking.check import Check as Check
from fused.errors import ExitStatus
from fused.machine import Machine
from fused.perf.comparison.profile_model import Breakdown, FunctionChange

DEFAULT_MIN_EFFECT = 0.02
DEFAULT_CONFIDENCE = 0.95
# The floor that moves as many bytes as the case does, and so is its ceiling of bandwidth.
COPY = "copy"


class Verdict(StrEnum):
    """`FASTER` and `SLOWER` stand for better and worse where the quantity is not a time."""

    SLOWER = "slower"
    FAILED = "failed"
    FASTER = "faster"
    INCONCLUSIVE = "inconclusive"
    ADDED = "added"
    REMOVED = "removed"
    SKIPPED = "skipped"
    UNCHANGED = "unchanged"


class Kind(StrEnum):
    """What the two sides are, which decides the table's layout."""

    REVISIONS = "revisions"  # timed in turns; shown as a change in per cent
    STORED = "stored"  # timed at different moments; shown likewise, with a warning
    IMPLEMENTATIONS = "implementations"  # timed in turns; shown as a speed-up


@dataclass(frozen=True)
class Ratio:
    """One value over another. The bounds are None where there are too few samples for any."""

    estimate: float
    low: float | None = None
    high: float | None = None

    def inverse(self) -> Ratio:
        return Ratio(
            1 / self.estimate,
            1 / self.high if self.high else None,
            1 / self.low if self.low else None,
        )


@dataclass(frozen=True)
class Memory:
    """What one call allocates, exactly, and what is held between calls."""

    peak_bytes: int
    allocations: int
    held_bytes: int = 0


@dataclass(frozen=True)
class Measurement:
    """One side of one case, in the row's unit."""

    value: float  # the median
    spread: float | None = None  # half the interquartile range, as a fraction of `value`
    samples: tuple[float, ...] = ()
    memory: Memory | None = None
    extra_info: dict[str, Any] = field(default_factory=dict)  # what a pytest benchmark noted
    mean: float | None = None  # only where slow calls part it from the median


@dataclass(frozen=True)
class Peer:
    """A further implementation, timed in the same turns."""

    name: str
    measurement: Measurement | None = None  # None where it could not run; `note` says why
    ratio: Ratio | None = None  # head over this peer
    floor: bool = False  # a plain copy, or a stage of head itself: shown, but no rival
    note: str = ""
    check: Check | None = None


@dataclass(frozen=True)
class Row:
    """One case."""

    name: str
    verdict: Verdict
    base: Measurement | None = None
    head: Measurement | None = None
    ratio: Ratio | None = None  # head over base; None where either is missing or not positive
    unit: str = "seconds"
    higher_is_better: bool = False
    exact: bool = False  # every run gave the same value, so no statistics were needed
    replicates: int = 0  # the independent units behind the interval
    params: dict[str, str] = field(default_factory=dict)
    bytes_moved: int | None = None  # by one call, where the case declares it
    flops: int | None = None  # likewise
    peers: tuple[Peer, ...] = ()
    note: str = ""  # one line: why it failed or was skipped, or what would settle it
    traceback: str = ""
    out_of_time: bool = False  # the budget ended before both sides had been measured once
    check: Check | None = None  # of head in a race, unless that was turned off; `note` says more
    profile: tuple[FunctionChange, ...] = ()  # what stands out, the largest change first
    breakdown: Breakdown | None = None  # the rest of the profile, if one was asked for
    reached: bool = True  # False if the change cannot affect it; then only an audit measures it
    cause: str = ""  # the function that slowed an ordinary test
    calls: int | None = None  # how often a recorded run made this call

    @property
    def is_left_out(self) -> bool:
        return not self.reached and self.verdict is Verdict.UNCHANGED and self.base is None

    @property
    def is_miss(self) -> bool:
        """Whether it changed although it would have been left out, which is our fault."""
        return not self.reached and self.verdict in (Verdict.SLOWER, Verdict.FASTER)

    @property
    def differs(self) -> bool:
        """Then its ratio is between unlike things, and no view may show it as a speed-up."""
        return self.check is Check.DIFFERS

    @property
    def size(self) -> float:
        """How many times the sides lie apart, either way. Infinite where there is no ratio."""
        return max(self.ratio.estimate, 1 / self.ratio.estimate) if self.ratio else float("inf")

    @property
    def has_no_interval(self) -> bool:
        """Whether it is undecided, with too few replicates to bound the change at all."""
        unbounded = self.replicates == 1 or (self.ratio is not None and self.ratio.low is None)
        return self.verdict is Verdict.INCONCLUSIVE and 0 < self.replicates < 4 and unbounded

    @property
    def speedup(self) -> Ratio | None:
        """How many times better head is than base."""
        if self.ratio is None or self.higher_is_better:
            return self.ratio
        return self.ratio.inverse()

    @property
    def fastest_peer(self) -> Peer | None:
        """The rival that head does worst against, the base included. None if there are no peers."""
        rivals = [p for p in self.peers if p.ratio and not p.floor and p.check is not Check.DIFFERS]
        if rivals and self.ratio:
            rivals.append(Peer("", self.base, self.ratio))
        return max(rivals, key=lambda peer: peer.ratio.estimate if peer.ratio else 0, default=None)


@dataclass(frozen=True)
class Side:
    """What was measured as base or as head."""

    label: str
    commit: str | None = None
    loaded: dict[str, str] = field(default_factory=dict)  # package -> the file that it came from


@dataclass(frozen=True)
class Forecast:
    """What head would do for the run whose calls were raced."""

    op: str
    seconds: float  # of the run
    share: float  # of those, in the op's calls
    gain: float | None = None  # the run's speed-up; None if a row failed or differs


@dataclass(frozen=True, repr=False)
class ComparisonData:
    """Two sides, case by case. `Comparison` adds the ways to show and store it."""

    kind: Kind
    base: Side
    head: Side
    rows: tuple[Row, ...]
    machine: Machine | None = None
    min_effect: float = DEFAULT_MIN_EFFECT
    confidence: float = DEFAULT_CONFIDENCE
    notes: tuple[str, ...] = ()
    date: str | None = None  # ISO 8601, with a time zone
    uncovered: tuple[str, ...] = ()  # the functions that changed, and that no case runs
    forecast: Forecast | None = None

    def having(self, *verdicts: Verdict) -> list[Row]:
        return [row for row in self.rows if row.verdict in verdicts]

    @property
    def exit_status(self) -> ExitStatus:
        """A regression outranks a failure. A kernel that loses a race is no regression."""
        if self.kind is not Kind.IMPLEMENTATIONS and self.having(Verdict.SLOWER):
            return ExitStatus.REGRESSION
        measured = any((row.base and row.head) or not row.reached for row in self.rows)
        untried = any(not (row.base or row.head) for row in self.having(Verdict.INCONCLUSIVE))
        too_few = self.kind is Kind.REVISIONS and any(row.has_no_interval for row in self.rows)
        if self.having(Verdict.FAILED) or untried or too_few or not measured:
            return ExitStatus.INCOMPLETE
        return ExitStatus.OK
