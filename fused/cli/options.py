"""Every flag that several commands share is defined once, so it means the same in each."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer


class Format(StrEnum):
    TERMINAL = "terminal"
    MARKDOWN = "markdown"
    JSON = "json"


class Device(StrEnum):
    CPU = "cpu"
    CUDA = "cuda"


def parse_effect(text: str) -> float:
    """`2%` and `0.02` are the same. A bare `2` is refused, since it could mean either."""
    text = str(text).strip()
    try:
        effect = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        effect = 0
    if not 0 < effect < 1:
        raise typer.BadParameter(f"{text!r} is not between 0% and 100%; write 2% or 0.02")
    return effect


def parse_duration(text: str) -> float:
    """Seconds, from `90`, `90s`, `5m` or `1h`."""
    text = str(text).strip()
    scale = {"s": 1, "m": 60, "h": 3600}.get(text[-1:])
    try:
        seconds = float(text[:-1]) * scale if scale else float(text)
    except ValueError:
        seconds = 0
    if not 0 < seconds < float("inf"):
        raise typer.BadParameter(f"{text!r} is not a length of time; write 90, 90s, 5m or 1h")
    return seconds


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
Threads = Annotated[
    int, typer.Option("--threads", min=1, metavar="N", help="Threads for the code that is timed.")
]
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
    float,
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
    typer.Option("--config", metavar="FILE", help="The asv.conf.json, if not the nearest one."),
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
Scheduler = Annotated[
    str | None,
    typer.Option(
        "--scheduler",
        metavar="ADDRESS",
        help="Measure on this Dask cluster, such as tcp://HOST:8786. Needs the cluster extra.",
    ),
]
