"""The list of subcommands, and the one place where errors become exit statuses."""

import sys
import traceback
from typing import Annotated

import typer

import fused
from fused.cli.bench import bench
from fused.cli.bisect import bisect
from fused.cli.compare import compare
from fused.cli.doctor import doctor
from fused.cli.explain import explain
from fused.cli.export import export
from fused.cli.help import Command
from fused.cli.history import history
from fused.cli.init import init
from fused.cli.nightly import nightly
from fused.cli.process import ignoring_closed_pipe
from fused.cli.report import report
from fused.errors import ExitStatus, FusedError
from fused.text.escape import plain_lines

# Help is plain text: importing rich to draw it would double the time of `fused --help`.
app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"fused-bench {fused.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Fused PyTorch kernels, and benchmarks whose verdicts hold on a noisy machine.

    Example: fused bench

    Exit status: 0 fine, 1 regression, 2 wrong use or set-up, 3 incomplete.
    """


for command, summary in (
    (bench, "Time unfused code beside the fused kernels."),
    (init, "Add a starter benchmark and the notebooks to your project."),
    (compare, "Say what got faster or slower between two revisions."),
    (history, "Measure a range of commits."),
    (bisect, "Name the commit behind a slowdown."),
    (nightly, "Measure new commits, confirm, bisect and report."),
    (report, "Write an offline HTML report of stored results."),
    (explain, "List what fuses in a model, and what does not."),
    (export, "Write a model as ONNX, with single-node ops."),
    (doctor, "Check the compilers, the GPU, the cache and the noise."),
):
    app.command(cls=Command, short_help=summary)(command)


def main() -> None:
    sys.stdout, sys.stderr = ignoring_closed_pipe(sys.stdout), ignoring_closed_pipe(sys.stderr)
    try:
        app(prog_name="fused")
    except (FusedError, OSError) as error:
        print(plain_lines(f"error: {error}"), file=sys.stderr)
        sys.exit(error.status if isinstance(error, FusedError) else ExitStatus.INCOMPLETE)
    except Exception:
        # Python's own status for a crash is 1, which a CI gate would read as a regression.
        traceback.print_exc()
        sys.exit(ExitStatus.INCOMPLETE)
