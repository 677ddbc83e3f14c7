"""Writes a revision's files into a folder, and only reads the user's repository to do so."""

import shutil
from pathlib import Path

from fused.git import find_commit, git, try_git
from fused.measure.project.config import LARGEST_COPY, Revision
from fused.measure.project.repository import hash_kind, is_url

# Settings that would thin out the copy, or write into the user's repository.
_PLAIN_INDEX = [
    part
    for setting in ("core.sparseCheckout", "core.splitIndex", "core.fsmonitor", "submodule.recurse")
    for part in ("-c", f"{setting}=false")
]


def check_out(repo: Path, revision: Revision, destination: Path) -> None:
    _export(repo, revision.commit, destination)
    for name in revision.changes:
        target = destination / name
        if target.is_dir() and not target.is_symlink():
            shutil.rmtree(target)
        elif target.is_symlink() or target.exists():
            target.unlink()
    for name in revision.changes:
        source, target = repo / name, destination / name
        if source.is_symlink() or source.is_file():
            target.parent.mkdir(parents=True, exist_ok=True)
            if source.lstat().st_size > LARGEST_COPY:
                target.symlink_to(source)
            else:
                shutil.copy(source, target, follow_symlinks=False)


def _export(repo: Path, commit: str, destination: Path) -> None:
    """Unlike `git worktree`, this registers nothing that a kill could leave behind.

    The copy borrows the repository's objects and tags, for builds that ask git for a version.
    """
    destination.mkdir(parents=True, exist_ok=True)
    git(
        destination,
        *("init", "--quiet", "--template=", f"--object-format={hash_kind(commit)}"),
        env={"GIT_DEFAULT_REF_FORMAT": "files"},
    )
    own = destination / ".git"
    shared = (repo / git(repo, "rev-parse", "--git-common-dir")).resolve()
    (own / "objects/info/alternates").write_text(f"{shared / 'objects'}\n")
    (own / "HEAD").write_text(f"{commit}\n")
    tags = git(repo, "for-each-ref", "--format=%(objectname) %(refname)", "refs/tags")
    (own / "packed-refs").write_text(tags and tags + "\n", errors="surrogateescape")
    if (shared / "shallow").exists():
        shutil.copy(shared / "shallow", own)
    # Run from the user's repository, whose settings can fetch what a partial clone or LFS lacks.
    git(
        repo,
        *_PLAIN_INDEX,
        *("-c", "core.hooksPath=/dev/null", f"--work-tree={destination}"),
        *("read-tree", "--reset", "-u", commit),
        env={"GIT_INDEX_FILE": str(own / "index")},
    )
    if (destination / ".gitmodules").exists():
        _export_submodules(repo, commit, destination)


def _export_submodules(repo: Path, commit: str, destination: Path) -> None:
    for entry in git(repo, "ls-tree", "-r", "-z", commit).split("\0"):
        if not entry.startswith("160000"):
            continue
        description, _, name = entry.partition("\t")
        wanted = description.split()[2]
        if (repo / name / ".git").exists() and find_commit(repo / name, wanted):
            _export(repo / name, wanted, destination / name)
        else:
            update = ("submodule", "update", "--init", "--recursive", "--", name)
            git(destination, *_as_if_cloned(repo), *update)


def _as_if_cloned(repo: Path) -> list[str]:
    """A submodule's relative URL starts from the remote's, and the copy has no remote."""
    remotes = git(repo, "remote").split()
    remote = "origin" if "origin" in remotes or not remotes else remotes[0]
    url = try_git(repo, "config", f"remote.{remote}.url") or str(repo)
    url = url if is_url(url) else str((repo / url).resolve())
    # The neighbours of a repository on this disk are on this disk too.
    local = ["-c", "protocol.file.allow=always"] if url.startswith(("/", "file:")) else []
    return ["-c", f"remote.origin.url={url}", *local]
