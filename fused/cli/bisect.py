"""`fused bisect`."""

from typing import Annotated

import typer

from fused.cli import options
from fused.cli.process import exit_on_signals
from fused.cli.progress import log_comparison, log_culprit, progress_bar


def bisect(
    good: Annotated[str, typer.Argument(metavar="GOOD", help="A revision from before the change.")],
    bad: Annotated[str, typer.Argument(metavar="BAD", help="A later one.")] = "HEAD",
    bench: options.Bench = None,
    min_effect: options.MinEffect = None,
    budget: options.Budget = None,
    threads: options.OptionalThreads = None,
    output_format: options.OutputFormat = options.Format.TERMINAL,
    config: options.Config = None,
    pytest: options.Pytest = None,
    pytest_args: options.PytestArgs = None,
    run: options.Run = None,
    build: options.BuildCommand = None,
    repo: options.Repo = None,
    check_memory: options.CheckMemory = False,
    scheduler: options.Scheduler = None,
) -> None:
    """Name the commits that made a project's benchmarks slower, or use more memory.

    Every step times two commits in turns. The checkout and the stored results are left alone.

    Example: fused bisect v1.0 main -b layer_norm

    Exit status: 0 nothing got worse, 1 a culprit, 2 wrong use or set-up, 3 no verdict.
    """
    from fused.measure.bisection import outcome, render
    from fused.measure.bisection.comparer import Comparer
    from fused.measure.machines.opening import open_pool
    from fused.measure.machines.pool import Settings
    from fused.measure.project.config import Project
    from fused.measure.timing.deadline import Deadline
    from fused.perf.comparison.comparison import print_comparison

    exit_on_signals()
    deadline = Deadline(budget)
    project = Project.load(
        config,
        pytest=pytest,
        pytest_args=pytest_args,
        run=run,
        build=build,
        repo=repo,
        threads=threads,
        min_effect=min_effect,
        check_memory=check_memory or None,
    )
    with (
        open_pool(project, Settings(project.config.threads), scheduler) as pool,
        progress_bar() as progress,
    ):
        comparer = Comparer(
            pool, project.config.min_effect, deadline, progress, log_comparison, log_culprit
        )
        bisection = outcome.bisect(project.repo, good, bad, comparer, bench or ())
    if output_format is options.Format.TERMINAL:
        print_comparison(bisection.ends)
        typer.echo("\n" + render.to_text(bisection), nl=False)
    else:
        renderer = render.to_json if output_format is options.Format.JSON else render.to_markdown
        typer.echo(renderer(bisection), nl=False)
    raise typer.Exit(bisection.exit_status)
