"""What `history`, `bisect` and `nightly` share."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fused.cli.options import parse_duration

if TYPE_CHECKING:
    from fused.measure.history.commits import Commit
    from fused.measure.history.records import Record
    from fused.perf.comparison import Comparison

SchedulerOption = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="Measure on this Dask cluster, such as tcp://HOST:8786."),
]
ResultsOption = Annotated[
    Path | None,
    typer.Option(metavar="FOLDER", help="Where results are kept.", show_default="results_dir"),
]
MachineOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The series to add to.", show_default="from the hardware"),
]
ProcessesOption = Annotated[
    int, typer.Option(min=1, max=100, help="Processes that time each case, for each commit.")
]
TimeOption = Annotated[
    float,
    typer.Option(
        "--time", parser=parse_duration, metavar="TIME", help="Timing in each of those processes."
    ),
]
TotalBudgetOption = Annotated[
    float | None,
    typer.Option(
        "--budget",
        parser=parse_duration,
        metavar="TIME",
        help="Stop after this long, such as 90s or 2h, with what has been found.",
    ),
]


def log_record(commit: "Commit", record: "Record") -> None:
    from fused.perf.render.escape import plain, plain_lines

    print(plain(f"{commit.label} {record.seconds:5.1f} s  {commit.subject}"), file=sys.stderr)
    if failed := [each for each in record.outcomes if each.status == "failed"]:
        lines = [
            f"{len(failed)} of {len(record.outcomes)} cases failed; {failed[0].slot.case.name}:"
        ]
        lines += plain_lines(record.log or failed[0].note).splitlines()[-8:]
        print("\n".join(f"    {plain(line)}" for line in lines), file=sys.stderr)


def log_comparison(comparison: "Comparison") -> None:
    from fused.measure.bisection.render import describe_comparison

    print(describe_comparison(comparison), file=sys.stderr)
