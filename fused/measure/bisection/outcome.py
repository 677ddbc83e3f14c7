"""A whole bisection, from two names to a verdict."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fused.errors import ExitStatus, UsageError
from fused.git import resolve_commit
from fused.measure.bisection.comparer import Comparer
from fused.measure.bisection.culprit import Culprit, having
from fused.measure.bisection.search import Search
from fused.measure.project.commits import merge_base, require_whole_history
from fused.perf.comparison.comparison import Comparison
from fused.perf.comparison.model import Verdict
from fused.text.units import count


@dataclass(frozen=True)
class Bisection:
    ends: Comparison
    culprits: tuple[Culprit, ...]  # of what got worse, oldest first
    notes: tuple[str, ...]
    comparisons: int
    seconds: float

    @property
    def exit_status(self) -> ExitStatus:
        if self.culprits:
            return ExitStatus.REGRESSION
        return ExitStatus.INCOMPLETE if self.ends.having(Verdict.SLOWER) else self.ends.exit_status

    @property
    def summary(self) -> str:
        ends = f"{self.ends.base.label} and {self.ends.head.label}"
        if self.culprits:
            return f"{count(len(self.culprits), 'culprit')} between {ends}"
        if self.ends.having(Verdict.SLOWER):
            return f"No culprit: the difference between {ends} did not repeat"
        if self.ends.exit_status is not ExitStatus.OK:
            return f"No verdict: {ends} could not be compared on every case"
        if unclear := len(self.ends.having(Verdict.INCONCLUSIVE)):
            return f"No culprit: nothing was shown to be worse between {ends}; {unclear} unclear"
        return f"No culprit: nothing got worse between {ends}"


def resolve_ends(repo: Path, good: str, bad: str) -> tuple[str, str, list[str]]:
    """Two commits, the first an ancestor of the second, and a note if that took a change."""
    old, new = resolve_commit(repo, good), resolve_commit(repo, bad)
    fork = merge_base(repo, old, new)
    if old == new:
        raise UsageError(f"{good} and {bad} are the same commit; give an older and a newer one")
    if fork == new:
        raise UsageError(f"{bad} is older than {good}; the older, good commit comes first")
    if fork is None:
        require_whole_history(repo, "bisection")
        raise UsageError(f"{good} and {bad} share no history; `fused compare` can compare them")
    note = f"{good} is not an ancestor of {bad}, so the search began where they part: {fork[:8]}."
    return fork, new, [] if fork == old else [note]


def bisect(
    repo: Path, good: str, bad: str, comparer: Comparer, bench: Sequence[str] = ()
) -> Bisection:
    old, new, notes = resolve_ends(repo, good, bad)
    ends = comparer.survey(old, new, None, bench)
    # With something to follow, time is better spent on that than on the doubtful cases.
    if not ends.having(Verdict.SLOWER):
        ends = comparer.clarify(ends)
    found = Search(repo, comparer).explain(having(ends, Verdict.SLOWER))
    culprits = sorted((each for each in found if each.is_worse), key=lambda each: each.bad.time)
    if comparer.ran_out:
        notes.append("The time ran out before the search was complete; raise --budget.")
    seconds = round(comparer.deadline.spent, 1)
    return Bisection(ends, tuple(culprits), tuple(notes), comparer.comparisons, seconds)
