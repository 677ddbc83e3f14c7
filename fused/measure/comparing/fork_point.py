"""Which two revisions a comparison is of, given that a branch may be behind its base."""

from dataclasses import replace

from fused.errors import UsageError
from fused.git import git, resolve_commit
from fused.measure.project.commits import merge_base, require_whole_history
from fused.measure.project.config import Project, Revision
from fused.text.units import count


def resolve_sides(
    project: Project, base: str | None, head: str | None
) -> tuple[dict[str, Revision], list[str]]:
    """The sides, and notes on them. `A...B` is B against its fork point, as in `git diff`."""
    if base and "..." in base:
        if head is not None:
            raise UsageError(f"{base!r} names both sides, so leave out {head!r}")
        trunk, branch = (name or "HEAD" for name in base.split("...", 1))
        fork = merge_base(project.repo, *(resolve_commit(project.repo, n) for n in (trunk, branch)))
        if fork is None:
            require_whole_history(project.repo, "finding the fork point")
            raise UsageError(f"{trunk} and {branch} have no commit in common")
        start = replace(project.revision(fork), label="fork point")
        return {"base": start, "head": project.revision(branch)}, []
    old, new = project.revision(base), project.revision(head)
    sides = {"base": old, "head": new}
    fork = merge_base(project.repo, old.commit, new.commit)
    if base is None or fork is None or fork == old.commit:
        return sides, []
    # Two commits of one line, newest first, are a deliberate look backwards.
    if head is not None and fork == new.commit:
        return sides, []
    behind = int(git(project.repo, "rev-list", "--count", f"{new.commit}..{old.commit}"))
    instead = f"{old.label}...{new.label}" if head else fork[:8]
    return sides, [
        f"{old.label} has {count(behind, 'commit')} that {new.label} lacks, whose effects show "
        f"here in reverse. `fused compare {instead}` compares with the fork point."
    ]
