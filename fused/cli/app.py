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
from fused.cli.history import history
from fused.cli.nightly import nightly
from fused.cli.report import report
from fused.errors import ExitStatus, FusedError

# Help is plain text: importing rich to draw it would double the time of `fused --help`.
app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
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

    Exit status: 0 fine, 1 regression, 2 wrong use or set-up, 3 incomplete.
    """


app.command(short_help="Time unfused code beside the fused kernels.")(bench)
app.command(short_help="Say what got faster or slower between two revisions.")(compare)
app.command(short_help="Measure a range of commits.")(history)
app.command(short_help="Name the commit behind a slowdown.")(bisect)
app.command(short_help="Measure new commits, confirm, bisect and report.")(nightly)
app.command(short_help="List what fuses in a model, and what does not.")(explain)
app.command(short_help="Write a model as ONNX, with single-node ops.")(export)
app.command(short_help="Write an offline HTML report of stored results.")(report)
app.command(short_help="Check the compilers, the GPU, the cache and the noise.")(doctor)


def main() -> None:
    try:
        app(prog_name="fused")
    except (FusedError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.status if isinstance(error, FusedError) else ExitStatus.INCOMPLETE)
    except Exception:
        # Python's own status for a crash is 1, which a CI gate would read as a regression.
        traceback.print_exc()
        sys.exit(ExitStatus.INCOMPLETE)
