"""The branch that the nightly run follows, and where other commits fall on it."""

from pathlib import Path

from fused.git import find_commit
from fused.measure.bisection.comparer import commits_of
from fused.measure.bisection.culprit import Culprit, Unsplit
from fused.measure.project.commits import mainline

_DENSE_TRAIL = 32


class Timeline:
    def __init__(self, repo: Path, tip: str) -> None:
        self.repo = repo
        self.commits = mainline(repo, tip)
        self.positions = {commit.hash: i for i, commit in enumerate(self.commits)}

    def place(self, commit: str) -> int | None:
        """Its position or, if the branch has been rewritten, that of the last commit they share."""
        if commit in self.positions:
            return self.positions[commit]
        if not find_commit(self.repo, commit):
            return None
        shared = len(self.commits) - len(mainline(self.repo, self.commits[-1].hash, after=commit))
        return shared - 1 if shared else None

    def trail(self, position: int) -> tuple[str, ...]:
        """Its ancestors, newest first: all of the nearest, and then ever fewer."""
        backs = [
            *range(1, _DENSE_TRAIL),
            *(_DENSE_TRAIL << i for i in range(position.bit_length())),
        ]
        return tuple(self.commits[position - back].hash for back in backs if back <= position)

    def span(self, culprit: Culprit) -> range:
        """The positions at which it may have come in. Empty if it is not on this branch."""
        good, bad = culprit.good.hash, culprit.bad.hash
        if culprit.merge:
            good, bad = culprit.merge.parents[0], culprit.merge.hash
        elif culprit.unsplit is Unsplit.OUT_OF_TIME:
            good, bad = commits_of(culprit.comparison)
        if good not in self.positions or bad not in self.positions:
            return range(0)
        return range(self.positions[good] + 1, self.positions[bad] + 1)


def overlap(one: range, other: range) -> bool:
    return max(one.start, other.start) < min(one.stop, other.stop)
