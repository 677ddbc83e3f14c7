"""`fused compare`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from fused.cli import options
from fused.cli.output import file_to_save, print_cases, show_and_save
from fused.cli.process import exit_on_signals
from fused.cli.progress import progress_bar
from fused.errors import ExitStatus, UsageError


def compare(
    base: Annotated[
        str, typer.Argument(metavar="BASE", help="A git revision, or a file of stored results.")
    ],
    head: Annotated[
        str | None,
        typer.Argument(metavar="HEAD", help="Likewise.", show_default="the working tree"),
    ] = None,
    bench: options.Bench = None,
    min_effect: options.MinEffect = 0.02,
    budget: options.Budget = None,
    threads: options.Threads = 1,
    device: options.OnDevice = options.Device.CPU,
    output_format: options.OutputFormat = options.Format.TERMINAL,
    save: options.Save = None,
    config: options.Config = None,
    results: options.Results = None,
    list_only: options.ListOnly = False,
) -> None:
    """Say which benchmarks of an asv project got faster or slower between two revisions.

    Both are timed in turns, so the verdicts hold on a busy machine. The checkout is left alone.
    With --results nothing runs: BASE and HEAD are commits or machines that are stored there.

    Example: fused compare main -b layer_norm --format markdown

    Exit status: 0 fine, 1 regression, 2 wrong use or set-up, 3 incomplete.
    """
    exit_on_signals()
    path = file_to_save(save)
    is_stored = results or _names_files(base, head)
    if list_only and is_stored:
        raise UsageError("--list names a revision's cases; for stored ones, use `fused report`")
    if list_only:
        raise typer.Exit(_list(head, config, bench or [], output_format))
    if is_stored:
        from fused.perf.unpaired.sides import compare_stored

        comparison = compare_stored(
            base, head, results=results, bench=bench or (), min_effect=min_effect
        )
    else:
        from fused.measure.comparing.revisions import compare as compare_revisions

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
    show_and_save(comparison, output_format, path)
    raise typer.Exit(comparison.exit_status)


def _names_files(base: str, head: str | None) -> bool:
    """A revision wins over a file of the same name. A mistyped file is still taken for a file."""
    from fused.git import find_commit

    exists = os.path.exists if head else os.path.isfile
    return any(
        (exists(name) or name.endswith((".json", ".gz"))) and not find_commit(Path(), name)
        for name in filter(None, (base, head))
    )


def _list(
    revision: str | None, config: Path | None, bench: list[str], output_format: options.Format
) -> ExitStatus:
    from fused.measure.comparing.one_revision import list_cases
    from fused.measure.project.config import Project
    from fused.text.escape import plain_lines

    names, broken = list_cases(revision, Project.load(config), bench)
    print_cases(names, output_format)
    for part, error in broken.items():
        print(plain_lines(f"error: {part}: {error}\n{error.traceback}"), file=sys.stderr)
    return ExitStatus.INCOMPLETE if broken else ExitStatus.OK
