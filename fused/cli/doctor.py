"""`fused doctor`."""

import shutil
import textwrap

import typer

from fused.errors import ExitStatus

_LABEL_WIDTH = 26


def doctor() -> None:
    """Check the compilers, the GPU, the cache and the timing noise, and say how to fix problems.

    It builds and runs one kernel for each device, which takes some seconds the first time.

    Example: fused doctor

    Exit status: 0 fine, 2 something is set up wrongly.
    """
    from fused.harness.diagnosis import Severity, diagnose
    from fused.text.escape import plain_lines

    width = max(shutil.get_terminal_size().columns - _LABEL_WIDTH, 30)
    problems = 0
    for diagnostic in diagnose():
        text = diagnostic.detail + (f"\nFix: {diagnostic.fix}" if diagnostic.fix else "")
        lines = [
            wrapped
            for line in plain_lines(text).splitlines()
            for wrapped in textwrap.wrap(
                line, width, break_long_words=False, break_on_hyphens=False
            )
        ]
        label = f"{diagnostic.severity:<9}{diagnostic.topic}".ljust(_LABEL_WIDTH)
        print(label + f"\n{' ' * _LABEL_WIDTH}".join(lines), flush=True)
        problems += diagnostic.severity is Severity.PROBLEM
    raise typer.Exit(ExitStatus.USAGE if problems else ExitStatus.OK)
