"""An asv results folder that survives kills, a full disk and a second writer."""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from fused.errors import UsageError
from fused.files import write_text
from fused.measure.history.result_file import ASV_FORMAT, ResultFile
from fused.measure.machines.jobs import Record
from fused.measure.machines.series import Series
from fused.measure.project.config import Project
from fused.perf.documents import UnreadableError, read_documents
from fused.perf.results.readers.asv import is_index, is_machine

_MACHINE_FORMAT = _REFERENCE_FORMAT = 1
_REFERENCE_FILE = "reference.state"
_LONGEST_ENVIRONMENT = 127  # asv hashes a longer name


class Store:
    def __init__(self, folder: Path) -> None:
        if folder.exists() and not folder.is_dir():
            raise UsageError(f"{folder} is a file; results need a folder")
        self.folder = folder

    @staticmethod
    def of(project: Project, folder: Path | None = None) -> "Store":
        return Store(folder or project.folder / project.config.results_dir)

    @property
    def private(self) -> Path:
        """For files that are not results. None ends in .json, or asv would warn about it."""
        return self.folder / ".fused"

    def lock(self, name: str) -> FileLock:
        """The system releases it when its holder dies."""
        ignore = self.private / ".gitignore"
        self.private.mkdir(parents=True, exist_ok=True)
        if not ignore.exists():
            write_text(ignore, "*.lock\n*.partial\n")
        return FileLock(self.private / f"{name}.lock")

    def read(self, series: Series, commit: str) -> ResultFile | None:
        return self._find(series, commit)[1]

    def reference(self) -> str | None:
        """The commit that cases are timed in turns with."""
        commit = (_load(self.private / _REFERENCE_FILE, _REFERENCE_FORMAT) or {}).get("commit")
        return commit if isinstance(commit, str) else None

    def keep_reference(self, commit: str) -> None:
        if commit != self.reference():
            data = {"format": "fused-reference", "version": _REFERENCE_FORMAT, "commit": commit}
            with self._writing():
                write_text(self.private / _REFERENCE_FILE, json.dumps(data, indent=1) + "\n")

    def describe_benchmarks(self, benchmarks: Mapping[str, Any], complete: bool) -> None:
        """Write benchmarks.json. Unless the list is `complete`, entries that it lacks stay."""
        path = self.folder / "benchmarks.json"
        with self._writing():
            _refuse_foreign(path, is_index)
            old = _load(path, ASV_FORMAT) or {}
            new = ({} if complete else old) | dict(benchmarks) | {"version": ASV_FORMAT}
            text = _as_asv_writes(new)
            if not old:
                _set_aside(path)
            if json.loads(text) != old:
                write_text(path, text)
            # Every writer holds the lock, so these were left by one that was killed.
            for leftover in [
                *self.folder.glob(".*.partial"),
                *self.folder.glob("[!.]*/.*.partial"),
            ]:
                leftover.unlink()

    def add(self, record: Record, commit_time: int) -> None:
        with self._writing():
            hardware = self._register(record.series)
            path, stored = self._find(record.series, record.commit)
            if stored is None:
                _set_aside(path)
            stored = stored or ResultFile.empty(record, commit_time, hardware)
            if stored.add(record):
                write_text(path, json.dumps(stored.to_document(), separators=(",", ":")) + "\n")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with self.lock("results"):
                yield
        except OSError as error:
            raise OSError(
                f"cannot write to {self.folder}: {error.strerror or error}. What it holds is "
                "whole; put that right and run the same command to resume"
            ) from None

    def _register(self, series: Series) -> dict[str, str]:
        """The facts on file win, since asv starts a new curve when any of them changes."""
        path = self.folder / series.machine / "machine.json"
        _refuse_foreign(path, is_machine)
        known = _load(path, _MACHINE_FORMAT)
        if known is None:
            _set_aside(path)
            known = series.hardware | {"version": _MACHINE_FORMAT}
            write_text(path, _as_asv_writes(known))
        return {key: value for key, value in known.items() if key != "version"}

    def _find(self, series: Series, commit: str) -> tuple[Path, ResultFile | None]:
        environment = series.environment
        if len(environment) > _LONGEST_ENVIRONMENT:
            environment = f"env-{hashlib.md5(environment.encode()).hexdigest()}"
        # Among very many commits, two will share the eight characters that asv names files by.
        for prefix in (commit[:8], commit):
            path = self.folder / series.machine / f"{prefix}-{environment}.json"
            stored = _load_results(path)
            if stored is None or stored.commit == commit:
                break
        return path, stored


def _as_asv_writes(data: Mapping[str, Any]) -> str:
    """To the byte, with no last newline, so that `asv run` leaves a tracked file unchanged."""
    return json.dumps(data, indent=4, sort_keys=True)


def _refuse_foreign(path: Path, is_asvs: Callable[[dict[str, Any]], bool]) -> None:
    """asv fixes these files' names, so another tool's file of that name is in the way."""
    try:
        document = read_documents(path)[0]
    except UnreadableError:
        return
    if not (isinstance(document, dict) and is_asvs(document)):
        raise UsageError(
            f"{path} is another tool's file, and asv's format needs that name; move it, or choose "
            "another folder with --results"
        )


def _set_aside(path: Path) -> None:
    """Keep what cannot be read, under a name that no reader takes for results."""
    if path.exists():
        endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        names = (path.with_name(f".{path.name}.damaged{ending}") for ending in endings)
        path.replace(next(name for name in names if not name.exists()))


def _load_results(path: Path) -> ResultFile | None:
    document = _load(path, ASV_FORMAT)
    try:
        stored = ResultFile(document) if document else None
    except (LookupError, TypeError, AttributeError):
        return None
    if stored and stored.is_from_the_future:
        raise UsageError(f"{path} was written by a newer fused-bench; upgrade this one")
    return stored


def _load(path: Path, version: int) -> dict[str, Any] | None:
    """None if it is missing or damaged. Another version of the format is never overwritten."""
    try:
        document = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError, RecursionError):
        return None
    if not isinstance(document, dict) or not isinstance(found := document.get("version"), int):
        return None
    if found != version:
        fix = "run `asv update`" if found < version else "upgrade fused-bench"
        raise UsageError(f"{path} has format version {found}, not {version}; {fix}")
    return document
