"""Every flag that several commands share is defined once, so it means the same in each."""

from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from fused.text.units import parse_fraction, parse_seconds


class Format(StrEnum):
    TERMINAL = "terminal"
    MARKDOWN = "markdown"
    JSON = "json"


class Device(StrEnum):
    CPU = "cpu"
    CUDA = "cuda"


def parse_effect(text: str) -> float:
    return _as_flag(parse_fraction, text)


def parse_duration(text: str) -> float:
    return _as_flag(parse_seconds, text)


def _as_flag(parse: Callable[[str], float], text: str) -> float:
    try:
        return parse(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def _time(flag: str, help_text: str) -> Any:
    return typer.Option(flag, parser=parse_duration, metavar="TIME", help=help_text)


Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A .pt2 file, module:callable, file.py:callable, or a Hugging Face name or folder. "
        "The callable returns (model, args), (model, args, kwargs), or a model for --input.",
    ),
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        metavar="SHAPE",
        help="A random example input, such as 8x128 or 8x128:int64. May be repeated.",
    ),
]
OutputFormat = Annotated[
    Format,
    typer.Option(
        "--format",
        metavar="FORMAT",
        help="terminal, markdown (for a pull request) or json (versioned).",
    ),
]
Output = Annotated[
    Path, typer.Option("--output", "-o", metavar="FOLDER", help="Where to write the report.")
]
Save = Annotated[
    str | None,
    typer.Option(
        "--save",
        metavar="PATH",
        help="Also store the result, in a .json or .json.gz file, or under the date in a FOLDER/.",
    ),
]
ListOnly = Annotated[
    bool, typer.Option("--list", help="Name the matching cases, and time nothing.")
]
_THREADS = typer.Option(
    "--threads",
    min=1,
    metavar="N",
    show_default="1",
    help="Threads for the code that is timed. A project gets as many cores.",
)
Threads = Annotated[int, _THREADS]
# None leaves it to the project's settings.
OptionalThreads = Annotated[int | None, _THREADS]
OnDevice = Annotated[Device, typer.Option("--device", metavar="DEVICE", help="cpu or cuda.")]
Bench = Annotated[
    list[str] | None,
    typer.Option(
        "--bench",
        "-b",
        metavar="PATTERN",
        help="Only cases whose name holds this text or regular expression. May be repeated.",
    ),
]
MinEffect = Annotated[
    float | None,
    typer.Option(
        "--min-effect",
        parser=parse_effect,
        metavar="PERCENT",
        show_default="2%",
        help="The smallest change that matters.",
    ),
]
Budget = Annotated[
    float | None,
    _time("--budget", "Stop after this long, such as 90s or 2h, with what has been found."),
]
_TIME = _time("--time", "The least time for which a process times a case, such as 0.5s.")
Time = Annotated[float, _TIME]
OptionalTime = Annotated[float | None, _TIME]
Processes = Annotated[
    int,
    typer.Option(
        "--processes", min=1, max=100, metavar="N", help="Processes that time a case at a commit."
    ),
]
Config = Annotated[
    Path | None,
    typer.Option(
        "--config",
        metavar="FILE",
        help="The asv.conf.json or pyproject.toml, if not the nearest one.",
    ),
]
Pytest = Annotated[
    list[str] | None,
    typer.Option(
        "--pytest", metavar="PATH", help="The suite is these pytest benchmarks. May be repeated."
    ),
]
Tests = Annotated[
    list[str] | None,
    typer.Option(
        "--tests", metavar="PATH", help="The suite is these ordinary pytest tests. May be repeated."
    ),
]
PytestArgs = Annotated[
    str | None,
    typer.Option("--pytest-args", metavar="TEXT", help="Further arguments for pytest."),
]
Run = Annotated[
    list[str] | None,
    typer.Option(
        "--run",
        metavar="COMMAND",
        help="Time this shell command in each revision's tree. May be repeated.",
    ),
]
BuildCommand = Annotated[
    str | None,
    typer.Option(
        "--build",
        metavar="COMMAND",
        help='Build each revision with this, in place of pip. "" builds nothing.',
    ),
]
Repo = Annotated[
    Path | None,
    typer.Option(
        "--repo",
        metavar="FOLDER",
        help="The project's git checkout, if the suite or the results live elsewhere.",
    ),
]
CheckMemory = Annotated[
    bool, typer.Option("--check-memory", help="More tensor memory or heap is a regression.")
]
Profile = Annotated[
    bool,
    typer.Option(
        "--profile/--no-profile", help="Say which functions and torch ops account for a change."
    ),
]
Results = Annotated[
    Path | None, typer.Option("--results", metavar="FOLDER", help="Where results are stored.")
]
Machine = Annotated[
    str | None,
    typer.Option(
        "--machine", metavar="NAME", help="The series to add to, if not this hardware's own."
    ),
]
MeasureAll = Annotated[
    bool, typer.Option("--all", help="Also measure the cases that a change cannot reach.")
]
Scheduler = Annotated[
    str | None,
    typer.Option(
        "--scheduler",
        metavar="ADDRESS",
        help="Measure on this Dask cluster, such as tcp://HOST:8786. Needs the cluster extra.",
    ),
]
