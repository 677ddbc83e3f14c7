"""`load`: from a file or a folder to the results table."""

import gc
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

from fused.errors import IncompleteError, UsageError
from fused.git import try_git
from fused.perf.documents import UnreadableError, read_head, resembles_results
from fused.perf.results.readers import FORMATS, SPREADSHEET_SUFFIXES, Reader
from fused.perf.results.readers.run import Run
from fused.perf.results.readers.spreadsheet import find_header
from fused.perf.results.table import TableBuilder
from fused.text.escape import plain
from fused.text.units import count

# Hidden folders are passed over, except where asv and pytest's plugins store results by default.
_HIDDEN_STORES = (".asv", ".benchmarks", ".codspeed")
_NOT_RESULTS = re.compile(r"(^|/)(\.asv/(env|html)|node_modules|__pycache__|site-packages)$")
_SOURCE_SUFFIXES = (".py", ".ipynb", ".html", ".js", ".md", ".rst")
_LISTED_PROBLEMS, _LISTED_DATES = 10, 3


class UnreadableFileWarning(UserWarning):
    """A file in a folder of results was left out, or a date in one could not be read.

    Example:
        >>> import warnings
        >>> warnings.simplefilter("error", fused.perf.UnreadableFileWarning)
    """


def load(
    path: str | os.PathLike[str], *, repo: str | os.PathLike[str] | None = None
) -> pd.DataFrame:
    """Read a results file, or all those under a folder, into one table, oldest commit first.

    It imports no torch, and evaluates nothing that it reads. `fused.perf.results` lists the formats
    and the table's columns.

    Args:
        path: A file, or a folder of any mix of formats.
        repo: The git checkout that orders the commits and gives their subjects. The default is the
            one that holds `path`.

    Example:
        >>> table = fused.perf.load("results/asv")
        >>> latest = table.query("status == 'ok'").groupby("name").value.last()
    """
    table = load_quietly(path, repo)
    if problems := table.attrs["problems"]:
        warnings.warn(f"left out {list_problems(problems)}", UnreadableFileWarning, stacklevel=2)
    for text in table.attrs["warnings"]:
        warnings.warn(text, UnreadableFileWarning, stacklevel=2)
    return table


def load_quietly(
    path: str | os.PathLike[str], repo: str | os.PathLike[str] | None = None
) -> pd.DataFrame:
    """As `load`, for callers that show the problems themselves."""
    root = Path(path).expanduser()
    if not root.exists():
        raise UsageError(
            f"{plain(str(root))} does not exist; give a results file or folder, or store some "
            "with `fused history`"
        )
    is_folder = root.is_dir()
    checkout = _checkout(repo) if repo else _enclosing_checkout(root)
    reader = Reader()
    builder = TableBuilder(reader.case_index)
    problems: list[str] = []
    with _without_garbage_collection():
        for file, name in _files(root, problems) if is_folder else [(root, root.name)]:
            try:
                runs = reader.read(file)
            except UnreadableError as error:
                if not is_folder:
                    raise UsageError(plain(f"cannot read {root}: {error}")) from None
                problems.append(plain(f"{name}: {error}"))
                continue
            for run in runs:
                run.file = name
                builder.add(run)
        if not builder.runs:
            raise _nothing_found(root, problems)
        table = builder.build(checkout)
    table.attrs["root"] = str((root if is_folder else root.parent).resolve())  # of each `file`
    table.attrs["repo"] = checkout and str(checkout.resolve())
    table.attrs["problems"] = tuple(problems)
    table.attrs["warnings"] = _unread_dates(builder.runs)
    return table


def _unread_dates(runs: list[Run]) -> tuple[str, ...]:
    dates = [f"{date[:40]!r} in {run.file}" for run in runs for date in run.unread_dates]
    if not dates:
        return ()
    more = f" and {len(dates) - _LISTED_DATES} more" if len(dates) > _LISTED_DATES else ""
    listed = plain(", ".join(dates[:_LISTED_DATES]))
    return (f"Cannot read the date {listed}{more}, so runs may be out of order; write 2026-01-31.",)


def list_problems(problems: tuple[str, ...] | list[str]) -> str:
    lines = [f"{count(len(problems), 'unreadable file')}:"]
    lines += problems[:_LISTED_PROBLEMS]
    if len(problems) > _LISTED_PROBLEMS:
        lines.append(f"and {len(problems) - _LISTED_PROBLEMS} more")
    return "\n  ".join(lines)


def _nothing_found(root: Path, problems: list[str]) -> Exception:
    where = plain(str(root))
    if not root.is_dir():
        return UsageError(f"{where} describes results but holds none; give the folder instead")
    return IncompleteError(
        f"no results in {where}: looked there and in its subfolders for JSON or CSV, gzipped or "
        f"not, from {FORMATS}" + (f"; found {list_problems(problems)}" if problems else "")
    )


def _checkout(repo: str | os.PathLike[str]) -> Path:
    folder = Path(repo).expanduser()
    if try_git(folder, "rev-parse", "--git-dir") is None:
        raise UsageError(f"{plain(str(folder))} is not a git repository")
    return folder


def _enclosing_checkout(root: Path) -> Path | None:
    root = root.resolve()
    return next((at for at in (root, *root.parents) if os.path.exists(at / ".git")), None)  # noqa: PTH110


def _files(root: Path, problems: list[str]) -> Iterator[tuple[Path, str]]:
    """Each candidate with its name under `root`, in the order in which people number files."""

    def refused(error: OSError) -> None:
        problems.append(plain(f"{error.filename}: {error.strerror}"))

    for folder, subfolders, names in os.walk(root, onerror=refused):
        here = Path(folder)
        subfolders[:] = sorted(
            name
            for name in subfolders
            if (not name.startswith(".") or name in _HIDDEN_STORES)
            and not _NOT_RESULTS.search(f"{here.name}/{name}")
        )
        prefix = "" if here == root else f"{here.relative_to(root).as_posix()}/"
        for name in sorted(names, key=_natural):
            file = here / name
            if name.startswith(".") or (name.endswith(_SOURCE_SUFFIXES) and name != "data.js"):
                continue
            if name.lower().endswith((".json", ".json.gz")):
                if file.is_file() or not file.exists():  # never a pipe; a broken link is reported
                    yield file, prefix + name
            elif file.is_file() and _holds_results(file):
                yield file, prefix + name


def _holds_results(file: Path) -> bool:
    head = read_head(file)
    if file.suffix.lower() not in SPREADSHEET_SUFFIXES:
        return resembles_results(head)
    # A report's tables repeat the results, and so does a tool's CSV beside its JSON.
    if (header := find_header(head)) is None or file.with_name("report.json").exists():
        return False
    return not (header.tool and file.with_suffix(".json").exists())


def _natural(name: str) -> tuple[str, int, str]:
    """Sorts run9.json before run10.json."""
    numbered = re.match(r"(\D*)(\d{1,18})", name)
    return (numbered[1], int(numbered[2]), name) if numbered else (name, 0, name)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """JSON has no cycles, and searching millions of kept lists for them would double the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
