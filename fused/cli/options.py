"""Options and terminal furniture that several commands share."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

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


FormatOption = Annotated[
    Format, typer.Option("--format", help="Markdown suits a pull request; JSON is versioned.")
]
ThreadsOption = Annotated[int, typer.Option("--threads", min=1, help="Threads for each side.")]
DeviceOption = Annotated[
    Device, typer.Option("--device", help="Measure on the CPU, or on the GPU.")
]
BenchOption = Annotated[
    list[str] | None,
    typer.Option(
        "--bench", "-b", metavar="REGEX", help="Only cases whose name matches. May be repeated."
    ),
]
MinEffectOption = Annotated[
    float,
    typer.Option(
        "--min-effect",
        parser=parse_effect,
        metavar="PERCENT",
        show_default="2%",
        help="The smallest change that matters.",
    ),
]
BudgetOption = Annotated[
    float | None,
    typer.Option(
        "--budget",
        parser=parse_duration,
        metavar="TIME",
        help="The most time to spend measuring, such as 90s or 5m.",
    ),
]
ConfigOption = Annotated[
    Path | None,
    typer.Option(
        "--config", metavar="FILE", help="The asv.conf.json.", show_default="the nearest one"
    ),
]


def exit_on_signals() -> None:
    """Make a cancelled CI job or a closed terminal an exception, to be cleaned up like Ctrl-C."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, lambda received, _: sys.exit(128 + received))


@contextmanager
def progress_bar(log_steps: bool = False) -> Iterator[Callable[[str, float | None], None]]:
    """Yield `report(what, fraction_done)`, which draws on standard error if that is a terminal.

    With `log_steps`, a log gets a line for each report that has no fraction, such as a build.
    """
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    from fused.perf.render.escape import plain

    console = Console(stderr=True)
    columns = BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    # It draws only when told to, since a refreshing thread would disturb the timings.
    with Progress(
        *columns,
        console=console,
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task("", total=1)

        def report(what: str, fraction: float | None = None) -> None:
            if log_steps and fraction is None and not console.is_terminal:
                print(plain(what), file=sys.stderr)
            description = plain(what)[: max(console.width - 32, 10)]
            bar.update(task, description=description, completed=fraction, refresh=True)

        yield report
