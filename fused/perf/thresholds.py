"""What a project asks for single benchmarks: a threshold of their own, or a commit to start at."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from fused.git import find_commit, try_git
from fused.text.name_filter import Patterns

T = TypeVar("T")


@dataclass(frozen=True)
class Thresholds:
    """Each key is a text or a regular expression to find in a case's name, as with `--bench`."""

    effects: Mapping[str, float] = field(default_factory=dict)
    # Changes up to and including this commit are no regression. None means that none ever is.
    first_commits: Mapping[str, str | None] = field(default_factory=dict)
    fallback: "Thresholds | None" = None  # for the cases that none of `effects` names
    repo: Path | None = None  # where the names in `first_commits` are looked up

    def __post_init__(self) -> None:
        Patterns([*self.effects, *self.first_commits])  # Refuses a bad expression at once.

    @staticmethod
    def from_asv(effects: Mapping[str, float], starts: Mapping[str, str | None]) -> "Thresholds":
        sizes = {_from_asv(pattern): float(size) for pattern, size in effects.items()}
        if not all(0 <= size < math.inf for size in sizes.values()):
            raise ValueError("a threshold is a fraction, such as 0.05 for 5%")
        commits = {
            _from_asv(pattern): str(name) if name else None for pattern, name in starts.items()
        }
        return Thresholds(sizes, commits)

    def overridden_by(self, other: "Thresholds") -> "Thresholds":
        return replace(self, effects=other.effects, fallback=self)

    def effect(self, name: str) -> float | None:
        """The case's own threshold, if it has one. Of several the largest holds, as in asv."""
        if sizes := _matching(self.effects, name):
            return max(sizes)
        return self.fallback.effect(name) if self.fallback else None

    def waives(self, name: str, commit: str | None, later: Iterable[str] = ()) -> bool:
        """Whether a change at `commit` is no regression. `later` has hashes known to follow it."""
        if not (starts := _matching(self.first_commits, name)):
            return False
        known = [*filter(None, [commit, *later])]
        return any(
            start is None
            or any(each.startswith(start) for each in known)
            or self._leads_to(commit, start)
            for start in starts
        )

    def _leads_to(self, commit: str | None, start: str) -> bool:
        if self.repo is None or commit is None:
            return False
        old, new = (find_commit(self.repo, each) for each in (commit, start))
        return bool(old and new and try_git(self.repo, "merge-base", old, new) == old)


def _matching(values: Mapping[str, T], name: str) -> list[T]:
    return [value for pattern, value in values.items() if Patterns(pattern).found_in(name)]


def _from_asv(pattern: str) -> str:
    """asv's names have quotes around parameters and may end in @branch, and ours do not."""
    return re.sub(r"@[\w/.*-]*\$?$", "", pattern).replace("'", "'?")
