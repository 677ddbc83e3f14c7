"""Halves a line of commits, by one case, until a change lies between two neighbours."""

import itertools
import math
from collections.abc import Collection, Sequence

from fused.measure.bisection.comparer import Comparer
from fused.measure.bisection.culprit import is_measured
from fused.measure.project.commits import Commit, middles_first
from fused.perf.comparison.model import Row, Verdict

_LARGEST_THRESHOLD = 0.5


class Bracket:
    """Any half that shows a change of the right kind will do: the search looks for the rest later.

    The choices made here prove nothing. Only a fresh comparison of the final ends does.
    """

    def __init__(self, line: Sequence[Commit], change: Row, comparer: Comparer) -> None:
        self.line, self._change, self._comparer = list(line), change, comparer
        self.proved = self.line  # the narrowest range whose ends were seen to differ
        self.deduced = self.line  # the same, less the halves in which nothing was seen to change
        self._has_guessed = False
        self._broken: set[Commit] = set()

    def narrow(self, hints: Collection[str] = ()) -> None:
        """Try `hints` first. Afterwards, any commits left between the ends cannot be measured."""
        while middle := self._next(hints):
            is_early = self._is_at_or_before(middle)
            at = self.line.index(middle)
            if is_early is None:
                self._broken.add(middle)
            else:
                self.line = self.line[: at + 1] if is_early else self.line[at:]
                if not self._has_guessed or self.line == self.proved:
                    self.deduced, self._has_guessed = self.line, False

    def _next(self, hints: Collection[str]) -> Commit | None:
        inner = self.line[1:-1]
        hinted = (commit for commit in inner if commit.hash in hints)
        # Broken commits come in runs, so the next try is far from the last.
        order = itertools.chain(hinted, middles_first(inner))
        return next((commit for commit in order if commit not in self._broken), None)

    def _is_at_or_before(self, middle: Commit) -> bool | None:
        early = self._probe(self.line[0], middle, longer=False)
        if early is None:
            return None
        if early.verdict is self._change.verdict:
            self._change = early
            self.proved = self.line[: self.line.index(middle) + 1]
            return True
        if early.verdict is not Verdict.INCONCLUSIVE:
            return False
        late = self._probe(middle, self.line[-1], longer=True)
        if late is None:
            return None
        if late.verdict is self._change.verdict:
            self.proved = self.line[self.line.index(middle) :]
        if late.verdict is not Verdict.INCONCLUSIVE:
            return late.verdict is not self._change.verdict
        self._has_guessed = True
        return self._lean(early) > self._lean(late)

    def _probe(self, base: Commit, head: Commit, *, longer: bool) -> Row | None:
        name = self._change.name
        rows = self._comparer.compare(
            base.hash, head.hash, [name], self._threshold, longer=longer
        ).rows
        return next((row for row in rows if row.name == name and is_measured(row)), None)

    @property
    def _threshold(self) -> float:
        """A large change is told from none quickly, but half of it may be one of two."""
        least = self._comparer.min_effect
        if self._change.ratio is None:
            return least
        size = abs(self._change.ratio.estimate - 1)
        return min(max(min(size / 2, least), size / 4), _LARGEST_THRESHOLD)

    def _lean(self, row: Row) -> float:
        """How far it moved in the direction of the change."""
        return math.copysign(1, _difference(self._change)) * _difference(row)


def _difference(row: Row) -> float:
    assert row.base is not None
    assert row.head is not None
    if row.ratio:  # It is paired, which the two medians are not.
        return (row.ratio.estimate - 1) * row.base.value
    return row.head.value - row.base.value
