"""Questions about the commit graph."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from fused.errors import UsageError
from fused.git import git, resolve_commit, try_git

T = TypeVar("T")


@dataclass(frozen=True)
class Commit:
    hash: str
    subject: str
    time: int  # the author's, in seconds, which is the one that asv plots
    parents: tuple[str, ...]

    @property
    def label(self) -> str:
        return self.hash[:8]

    def __str__(self) -> str:
        return f"{self.label} {self.subject}"


def read_commit(repo: Path, name: str) -> Commit:
    return _list(repo, "--max-count=1", resolve_commit(repo, name))[0]


def mainline(repo: Path, tip: str, after: str | None = None) -> list[Commit]:
    """`tip` and its first parents, oldest first, without `after` and its ancestors."""
    return _list(repo, "--first-parent", tip, *([f"^{after}"] if after else []))


def commits_in(repo: Path, spec: str) -> list[Commit]:
    """Of `A..B`, `A^!` or `A`, as git reads them. Like asv, it stays out of merged branches."""
    if "..." in spec:
        raise UsageError(f"{spec!r} has three dots; write OLD..NEW, or COMMIT^! for one commit")
    if spec.endswith("^!"):
        return [read_commit(repo, spec.removesuffix("^!"))]
    old, dots, new = spec.partition("..")
    if not dots:
        return mainline(repo, resolve_commit(repo, spec))
    return mainline(repo, resolve_commit(repo, new or "HEAD"), resolve_commit(repo, old or "HEAD"))


def path_between(repo: Path, old: str, new: str) -> list[Commit]:
    """From `old` to its descendant `new`, each a parent of the next: the first, where possible."""
    between = {commit.hash: commit for commit in _list(repo, "--ancestry-path", new, f"^{old}")}
    between[old] = read_commit(repo, old)
    path = [between[new]]
    while path[-1].hash != old:
        path.append(next(between[parent] for parent in path[-1].parents if parent in between))
    return path[::-1]


def merge_base(repo: Path, one: str, other: str) -> str | None:
    return try_git(repo, "merge-base", "--end-of-options", one, other)


def is_ancestor(repo: Path, old: str, new: str) -> bool:
    return merge_base(repo, old, new) == old


def require_whole_history(repo: Path, purpose: str) -> None:
    if git(repo, "rev-parse", "--is-shallow-repository") == "true":
        raise UsageError(
            f"{purpose} needs the history that this shallow clone lacks; run "
            "`git fetch --unshallow` (in GitHub Actions, set `fetch-depth: 0`)"
        )


def middles_first(items: Sequence[T]) -> Iterator[T]:
    """The middle, then the middle of each half, and so on."""
    gaps = deque([(0, len(items))])
    while gaps:
        start, end = gaps.popleft()
        if start < end:
            middle = (start + end) // 2
            yield items[middle]
            gaps += [(middle + 1, end), (start, middle)]


def coarse_to_fine(items: Sequence[T]) -> list[T]:
    """The newest, the oldest, then what lies between, so that any start of it covers the whole."""
    return [*items[-1:], *items[:-1][:1], *middles_first(items[1:-1])]


def _list(repo: Path, *arguments: str) -> list[Commit]:
    commits = []
    text = git(
        repo, "rev-list", "--reverse", "--format=%x00%H%x00%at%x00%P%x00%s", *arguments, "--"
    )
    for line in text.split("\n"):
        if line.startswith("\0"):
            _, name, time, parents, subject = line.split("\0", 4)
            commits.append(Commit(name, subject, int(time or 0), tuple(parents.split())))
    return commits
