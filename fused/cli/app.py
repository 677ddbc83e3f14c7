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

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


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


app.command()(bench)
app.command()(compare)
app.command()(history)
app.command()(bisect)
app.command()(nightly)
app.command()(explain)
app.command()(export)
app.command()(report)
app.command()(doctor)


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
