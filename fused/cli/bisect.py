"""`fused bisect`."""

from typing import Annotated

import typer

from fused.cli.options import (
    BenchOption,
    ConfigOption,
    Format,
    FormatOption,
    MinEffectOption,
    ThreadsOption,
    exit_on_signals,
    progress_bar,
)
from fused.cli.series_options import SchedulerOption, TotalBudgetOption, log_comparison


def bisect(
    good: Annotated[str, typer.Argument(metavar="GOOD", help="A revision from before the change.")],
    bad: Annotated[str, typer.Argument(metavar="BAD", help="A later one.")] = "HEAD",
    bench: BenchOption = None,
    min_effect: MinEffectOption = 0.02,
    budget: TotalBudgetOption = None,
    threads: ThreadsOption = 1,
    output_format: FormatOption = Format.TERMINAL,
    config: ConfigOption = None,
    scheduler: SchedulerOption = None,
) -> None:
    """Name the commits that made an asv project's benchmarks slower, or use more memory.

    Every step times two commits in turns. The checkout and the stored results are left alone.

    Example: fused bisect v1.0 main -b layer_norm

    Exit status: 0 nothing got worse, 1 a culprit, 2 wrong use or set-up, 3 no verdict.
    """
    from fused.measure.bisection import outcome, render
    from fused.measure.bisection.referee import Referee
    from fused.measure.history.lab import Deadline, Settings, open_lab
    from fused.measure.project import Project
    from fused.perf.render import show

    exit_on_signals()
    deadline, project = Deadline(budget), Project.load(config)
    with open_lab(project, Settings(threads), scheduler) as lab, progress_bar() as progress:
        referee = Referee(lab, min_effect, deadline, progress, log_comparison)
        bisection = outcome.bisect(project.repo, good, bad, referee, bench or ())
    if output_format is Format.TERMINAL:
        show(bisection.ends)
        typer.echo("\n" + render.to_text(bisection), nl=False)
    else:
        renderer = render.to_json if output_format is Format.JSON else render.to_markdown
        typer.echo(renderer(bisection), nl=False)
    raise typer.Exit(bisection.exit_status)
