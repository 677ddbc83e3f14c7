"""`fused explain`: what the graph passes do to a model."""

import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from fused.errors import UsageError
from fused.files import write_text

ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A .pt2 file, module:callable, file.py:callable, or a Hugging Face name or folder. "
        "The callable returns (model, args), (model, args, kwargs), or a model for --input.",
    ),
]
InputOption = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        metavar="SHAPE",
        help="A random example input, such as 8x128 or 8x128:int64. May be repeated.",
    ),
]


def explain(
    model: ModelArgument,
    inputs: InputOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print versioned JSON.")] = False,
    picture: Annotated[
        Path | None,
        typer.Option(metavar="FILE.svg", dir_okay=False, help="Draw a block before and after."),
    ] = None,
    block: Annotated[
        str | None,
        typer.Option(
            metavar="PATH", show_default="the first repeated one", help="The module to draw."
        ),
    ] = None,
) -> None:
    """List what fuses in a model, what is declined, and why.

    Loading a model can run its code, so name only models that you trust.

    Example: fused explain sentence-transformers/all-MiniLM-L6-v2 --input 8x128
    """
    if block is not None and picture is None:
        raise UsageError("--block chooses what --picture draws; add --picture block.svg")
    from fused.graph import loading, report
    from fused.perf.render.escape import plain_lines

    with redirect_stdout(sys.stderr):  # The model's own code may print.
        example = loading.load(model, inputs or ())
        found = report.explain(example.model, example.args, example.kwargs)
    width = max(shutil.get_terminal_size().columns, 40)
    print(found.to_json() if as_json else plain_lines(found.to_text(width)))
    if picture is not None:
        write_text(picture, found.picture(block).svg)
