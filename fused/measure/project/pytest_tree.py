"""A copy of a built revision with today's tests laid over it, for pytest to run in.

pytest puts a test's folders on the path, and tests open files and start scripts by relative paths.
In the user's checkout any of those would reach today's code. Here they can only reach the revision.
"""

import contextlib
import shutil
import time
from pathlib import Path

from filelock import FileLock

from fused.git import try_git
from fused.measure.project.build import Build
from fused.measure.project.config import LARGEST_COPY, fingerprint
from fused.measure.project.pytest_files import files_under, todays_files, todays_paths
from fused.measure.project.repository import digest
from fused.measure.project.virtualenv import remove

_IN_USE_SECONDS = 3600
_CACHES = ("__pycache__", ".pytest_cache", ".benchmarks", ".codspeed", ".hypothesis")


def tree_with_todays_tests(build: Build) -> Path:
    project = build.project
    top, targets = project.top, project.config.pytest
    paths = todays_paths(top, targets)
    files = files_under(top) if project.has_own_suite_repo else todays_files(top, targets)
    ignored = _ignored(top, paths)
    contents = [(str(file.relative_to(top)), fingerprint(file)) for file in sorted(files)]
    tree = build.folder / f"tests-{digest(contents, [*map(str, (*paths, *ignored))])}"
    stamp = tree.with_suffix(".done")
    with FileLock(build.folder / "tests.lock"):
        if not stamp.exists():
            _prune(build.folder)
            remove(tree)
            _copy_revision(build.folder / "project", tree, paths)
            for file in files:
                _place(file, tree / file.relative_to(top), file.stat().st_size > LARGEST_COPY)
            for name in ignored:
                _place(top / name, tree / name, link=True)
        stamp.touch()
    return tree


def _copy_revision(source: Path, tree: Path, left_out: list[Path]) -> None:
    skipped = {source / path for path in left_out}

    def ignore(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(folder, name) in skipped]

    shutil.copytree(source, tree, symlinks=True, ignore=ignore)


def _ignored(top: Path, paths: list[Path]) -> list[str]:
    """What git ignores among the tests, such as data that they downloaded."""
    folders = [path for path in paths if (top / path).is_dir()]
    options = ("-z", "--others", "--ignored", "--exclude-standard", "--directory", "--")
    listed = try_git(top, "ls-files", *options, *folders) if folders else None
    names = (name.rstrip("/") for name in (listed or "").split("\0"))
    return [name for name in names if name and set(_CACHES).isdisjoint(Path(name).parts)]


def _place(source: Path, target: Path, link: bool) -> None:
    if target.is_dir() and not target.is_symlink():
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)  # It may be a link that leads out of the tree.
    if link:
        target.symlink_to(source)
    else:
        shutil.copy(source, target)


def _prune(folder: Path) -> None:
    for stamp in folder.glob("tests-*.done"):
        with contextlib.suppress(FileNotFoundError):
            if time.time() - stamp.stat().st_mtime > _IN_USE_SECONDS:
                stamp.unlink()
                remove(stamp.with_suffix(""))
