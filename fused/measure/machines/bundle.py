"""Carries a project to a machine that shares no files with this one."""

import hashlib
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from fused.errors import UsageError
from fused.files import cache_dir
from fused.git import git, try_git
from fused.measure.project.commits import require_whole_history
from fused.measure.project.config import Project, Revision
from fused.measure.project.pytest_files import files_under, todays_files
from fused.measure.project.repository import digest, hash_kind
from fused.measure.project.settings import SuiteKind
from fused.measure.project.virtualenv import remove

LARGEST_BUNDLE = 1 << 30


@dataclass(frozen=True)
class Bundle:
    project: Project  # as the sender sees it
    root: Path  # on the sender: the folder that holds both the configuration and the suite
    files: dict[str, tuple[int, bytes]]  # under `root`: mode and contents
    history: bytes  # a git bundle
    key: str
    hash_kind: str
    submodules: dict[str, dict[str, bytes]]  # each one's folder in git's, and the files of that
    edits: dict[str, bytes | Path]  # the working tree's changed files, or where a link leads
    programs: frozenset[str]  # those of them that are executable


def pack(project: Project, revisions: Sequence[Revision] = ()) -> Bundle:
    """The repository's history, and today's suite and configuration as they lie on disk.

    `revisions` are added, whether they are uncommitted or on no branch.
    """
    for name, _ in (moved for each in revisions for moved in each.moved_submodules):
        raise UsageError(f"the submodule {name} has moved; commit that before using --scheduler")
    commits = sorted({each.commit for each in revisions})
    changed = {name: project.repo / name for each in revisions for name in each.changes}
    links = {name: path.readlink() for name, path in changed.items() if path.is_symlink()}
    edited = {name: path for name, path in changed.items() if name not in links and path.is_file()}
    require_whole_history(project.repo, "--scheduler")
    is_asv = project.config.kind is SuiteKind.ASV
    root = Path(os.path.commonpath([project.folder, project.suite])) if is_asv else project.top
    settings = [project.config_path] if project.config_path.exists() else []
    paths = sorted({*settings, *_files(project, project.folder), *_suite_files(project)})
    stores = _submodule_stores(project.repo)
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "bundle")
        git(project.repo, "bundle", "create", "--quiet", file, "HEAD", "--all", *commits)
        stored = [path for store in stores.values() for path in store.values()]
        sent = (file, *paths, *stored, *edited.values())
        if sum(path.stat().st_size for path in sent) > LARGEST_BUNDLE:
            raise UsageError(
                "the repository and the benchmarks come to over 1 GiB, too much to send to a "
                "cluster; run this from a clone made with --single-branch, or on each machine"
            )
        history = file.read_bytes()
    files = {str(p.relative_to(root)): (p.stat().st_mode & 0o777, p.read_bytes()) for p in paths}
    contents = [
        (name, mode, hashlib.sha256(data).hexdigest()) for name, (mode, data) in files.items()
    ]
    tip = git(project.repo, "rev-parse", "HEAD")
    added = [commits, [each.changes_digest for each in revisions]]
    key = digest(contents, git(project.repo, "show-ref", "--head"), sorted(map(str, stored)), added)
    submodules = {
        folder: {name: path.read_bytes() for name, path in store.items()}
        for folder, store in stores.items()
    }
    edits = links | {name: path.read_bytes() for name, path in edited.items()}
    programs = frozenset(name for name, path in edited.items() if os.access(path, os.X_OK))
    return Bundle(project, root, files, history, key, hash_kind(tip), submodules, edits, programs)


def edits_folder(received: Project) -> Path:
    return received.repo.parent / "edits"


def unpack(bundle: Bundle) -> Project:
    """The project on this machine. Its repository stays in one place, so builds are reused."""
    sent = bundle.project
    home = cache_dir() / "received" / digest(str(sent.repo))
    repo, tree, stamp = home / "repo", home / "files", home / "key"
    repo.mkdir(parents=True, exist_ok=True)
    with FileLock(home / "lock"):
        if not stamp.exists() or stamp.read_text() != bundle.key:
            stamp.unlink(missing_ok=True)
            (home / "bundle").write_bytes(bundle.history)
            git(repo, "init", "--quiet", "--bare", f"--object-format={bundle.hash_kind}")
            git(repo, "bundle", "unbundle", home / "bundle")  # A fetch takes only what has a name.
            git(repo, "fetch", "--quiet", home / "bundle", "+refs/*:refs/*", "+HEAD:refs/sent")
            (home / "bundle").unlink()
            for folder, store in bundle.submodules.items():
                git(
                    repo, "init", "--quiet", "--bare", f"--object-format={bundle.hash_kind}", folder
                )
                for name, data in store.items():
                    (repo / folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (repo / folder / name).write_bytes(data)
            remove(tree)
            tree.mkdir()
            for name, (mode, data) in bundle.files.items():
                (tree / name).parent.mkdir(parents=True, exist_ok=True)
                (tree / name).write_bytes(data)
                (tree / name).chmod(mode)
            _write_edits(bundle, home / "edits")
            stamp.write_text(bundle.key)
    config_path = tree / sent.config_path.relative_to(bundle.root)
    here = replace(sent, config_path=config_path, repo=repo, top=tree)
    return replace(here, has_working_tree=False, environment=None)


def _write_edits(bundle: Bundle, folder: Path) -> None:
    remove(folder)
    for name, edit in bundle.edits.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(edit, Path):
            (folder / name).symlink_to(edit)
        else:
            (folder / name).write_bytes(edit)
            (folder / name).chmod(0o755 if name in bundle.programs else 0o644)


def _submodule_stores(repo: Path) -> dict[str, dict[str, Path]]:
    """Their objects alone, which a shallow one has too. No machine fetches a submodule itself."""
    own = (repo / git(repo, "rev-parse", "--git-common-dir")).resolve()
    stores = [head.parent for head in own.glob("modules/**/HEAD")]
    return {
        str(store.relative_to(own)): {
            str(path.relative_to(store)): path
            for path in (*store.glob("objects/*/*"), store / "shallow")
            if path.is_file() and path.parent.name != "info"
        }
        for store in stores
        if (store / "objects").is_dir()
    }


def _suite_files(project: Project) -> list[Path]:
    if project.config.kind is SuiteKind.ASV:
        return _files(project, project.suite)
    if project.has_own_suite_repo:
        return files_under(project.top)
    return todays_files(project.top, project.config.pytest)


def _files(project: Project, folder: Path) -> list[Path]:
    """What git tracks. Of the suite, also what it would track: nothing else leaves this machine."""
    kinds = ("--cached", "--others") if folder == project.suite else ("--cached",)
    listed = try_git(folder, "ls-files", "-z", "--exclude-standard", *kinds)
    if listed:
        paths = [folder / name for name in listed.split("\0")]
    else:
        paths = list(folder.rglob("*")) if folder == project.suite else []
    config = project.config
    outputs = [
        project.folder / name for name in (config.env_dir, config.results_dir, config.html_dir)
    ]
    return [
        path
        for path in paths
        if path.is_file()
        and "__pycache__" not in path.parts
        and not any(map(path.is_relative_to, outputs))
    ]
