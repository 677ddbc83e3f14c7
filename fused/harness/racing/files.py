"""The races that a user's file defines, for `fused bench FILE.py`."""

import runpy
import shutil
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from fused.errors import FusedError, UsageError
from fused.git import find_commit, try_git
from fused.harness.racing.definition import Definition, chosen_peers
from fused.harness.racing.forecast import with_forecast
from fused.harness.racing.race import DefinedRace
from fused.harness.racing.running import Progress, run_races
from fused.perf.comparison.comparison import Comparison


def file_in(pattern: str) -> tuple[Path, list[str]] | None:
    """The file that a pattern starts with, if any, and the words after it."""
    name, ending, words = f"{pattern.strip()} ".partition(".py ")
    return (Path(f"{name}.py").expanduser(), words.split()) if name and ending else None


@contextmanager
def races_in(path: Path, words: Sequence[str]) -> Iterator[list[Definition]]:
    """With only the cases that have every word. Meanwhile the user's modules can be imported."""
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
    root, module = path.resolve().parent, [path.stem]
    while (root / "__init__.py").is_file():
        root, module = root.parent, [root.name, *module]
    before = list(sys.path)
    sys.path[:0] = map(str, (root, Path.cwd(), Path.cwd() / "src"))
    try:
        yield _select(_load(path, ".".join(module)), path, words)
    finally:
        sys.path[:] = before


def _load(path: Path, module: str) -> list[Definition]:
    try:
        names = runpy.run_path(str(path), run_name=module)
    except FusedError:
        raise
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        line = f", line {frames[-1].lineno}" if frames else ""
        raise UsageError(f"{path}{line}: {type(error).__name__}: {error}") from error
    races: dict[type[DefinedRace], None] = dict.fromkeys(
        each for each in names.values() if isinstance(each, type) and DefinedRace in each.__bases__
    )
    if not (found := [each.definition for each in races]):
        raise UsageError(
            f'{path} defines no race; add one, as in `mine = fused.define_race("mine", eager, '
            "kernel, shapes=[(128, 768)])`"
        )
    return found


def _select(definitions: list[Definition], path: Path, words: Sequence[str]) -> list[Definition]:
    def has(name: str, word: str) -> bool:
        # A dtype is matched whole, or float16 would select bfloat16 too.
        return word in name.split() if word.startswith("float") else word in name

    chosen = [
        each if len(cases) == len(each.cases) else replace(each, cases=cases, calls=None)
        for each in definitions
        if (cases := [case for case in each.cases if all(has(case.name, w) for w in words)])
    ]
    if not chosen:
        raise UsageError(f"no case of {path} has all of {' '.join(words)!r}; --list names them")
    return chosen


def run_file(
    path: Path, words: Sequence[str], peers: bool, seconds: float | None, progress: Progress
) -> Comparison:
    with races_in(path, words) as definitions:
        chosen = [
            replace(
                each,
                peers=chosen_peers(True) if peers else each.peers,
                seconds=each.seconds if seconds is None else seconds,
            )
            for each in definitions
        ]
        table = run_races(chosen, progress, raises=False)
        # A forecast is of one whole recording.
        if len(chosen) == 1 and len(table.rows) == len(chosen[0].cases):
            table = with_forecast(table, chosen[0])
    commit = clean_commit(path.parent, "--untracked-files=no")
    return replace(table, head=replace(table.head, commit=commit))


def clean_commit(folder: Path, *scope: str) -> str | None:
    """None for edited code, whose results belong to no commit. `scope` is for `git status`."""
    if shutil.which("git") is None:
        return None
    edits = try_git(folder, "status", "--porcelain", *scope)
    return find_commit(folder, "HEAD") if edits == "" else None
