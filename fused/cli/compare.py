"""`fused compare`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from fused.cli.options import (
    BenchOption,
    BudgetOption,
    ConfigOption,
    Device,
    DeviceOption,
    Format,
    FormatOption,
    MinEffectOption,
    ThreadsOption,
    exit_on_signals,
    progress_bar,
)
from fused.errors import ExitStatus, UsageError


def compare(
    base: Annotated[
        str, typer.Argument(metavar="BASE", help="A git revision, or a file of stored results.")
    ],
    head: Annotated[
        str | None,
        typer.Argument(metavar="HEAD", help="Likewise.", show_default="the working tree"),
    ] = None,
    bench: BenchOption = None,
    min_effect: MinEffectOption = 0.02,
    budget: BudgetOption = None,
    threads: ThreadsOption = 1,
    device: DeviceOption = Device.CPU,
    output_format: FormatOption = Format.TERMINAL,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the comparison here, as JSON.")
    ] = None,
    config: ConfigOption = None,
    results: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER",
            help="Run nothing: BASE and HEAD are commits or machines in these stored results.",
        ),
    ] = None,
    list_only: Annotated[
        bool, typer.Option("--list", help="Print the names of HEAD's cases, and stop.")
    ] = False,
) -> None:
    """Say which benchmarks of an asv project got faster or slower between two revisions.

    Both are timed in turns, so the verdicts hold on a busy machine. The checkout is left alone.

    Example: fused compare main -b layer_norm --format markdown

    Exit status: 0 fine, 1 regression, 2 wrong use or set-up, 3 incomplete.
    """
    from fused.files import write_text
    from fused.perf.render import show

    exit_on_signals()
    if save and (save.is_dir() or (save.exists() and not save.is_file())):
        raise UsageError(f"--save takes the name of a file, and {save} is not one")
    if list_only:
        raise typer.Exit(_list(head, config, bench or []))
    if results or _names_files(base, head):
        from fused.perf.stored import compare_stored

        pattern = "|".join(bench or ()) or None
        comparison = compare_stored(
            base, head, results=results, pattern=pattern, min_effect=min_effect
        )
    else:
        from fused.measure.revisions import compare as compare_revisions

        with progress_bar(log_steps=True) as progress:
            comparison = compare_revisions(
                base,
                head,
                project=config,
                bench=bench or (),
                min_effect=min_effect,
                budget=budget,
                threads=threads,
                device=device,
                progress=progress,
            )
    show(comparison, output_format)
    if save:
        write_text(save, comparison.to_json())
    raise typer.Exit(comparison.exit_status)


def _names_files(base: str, head: str | None) -> bool:
    """A revision wins over a file of the same name. A mistyped file is still taken for a file."""
    from fused.perf.git import find_commit

    is_stored = os.path.exists if head else os.path.isfile
    return any(
        (is_stored(name) or name.endswith((".json", ".gz"))) and not find_commit(Path(), name)
        for name in filter(None, (base, head))
    )


def _list(revision: str | None, config: Path | None, bench: list[str]) -> ExitStatus:
    from fused.measure.project import Project
    from fused.measure.single import list_cases
    from fused.perf.render.escape import plain, plain_lines

    names, broken = list_cases(revision, Project.load(config), bench)
    for name in names:
        print(plain(name))
    for part, error in broken.items():
        print(plain_lines(f"error: {part}: {error}\n{error.traceback}"), file=sys.stderr)
    return ExitStatus.INCOMPLETE if broken else ExitStatus.OK
