"""`fused export`: a model as ONNX, with one node for each activation and norm."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from fused.cli import options
from fused.errors import UsageError, require_extra


def export(
    model: options.Model,
    output: Annotated[
        Path, typer.Argument(metavar="OUTPUT.onnx", dir_okay=False, help="The file to write.")
    ],
    inputs: options.Inputs = None,
    ort_ops: Annotated[
        bool,
        typer.Option(
            "--ort-ops", help="Also use BiasGelu, FastGelu and the skip norms of ONNX Runtime."
        ),
    ] = False,
    verify: Annotated[
        bool, typer.Option(help="Write the file only if ONNX Runtime agrees with eager.")
    ] = True,
) -> None:
    """Write a model as ONNX, with one node for each GELU and norm, and dynamic axes.

    It needs the onnx extra. Loading a model can run its code, so name only models that you trust.

    Example: fused export distilbert/distilgpt2 distilgpt2.onnx --ort-ops
    """
    if output.suffix != ".onnx":  # Swapped arguments must not overwrite the model.
        raise UsageError(f"the output's name must end in .onnx, unlike {output}")
    require_extra("onnx", "onnx", "onnxscript")  # Before a model is downloaded for nothing.
    from fused.graph import loading
    from fused.graph.onnx.export import export_onnx
    from fused.text.escape import plain

    with redirect_stdout(sys.stderr):  # The model's own code may print.
        example = loading.load(model, inputs or ())
        result = export_onnx(
            example.model, example.args, output, example.kwargs, ort_ops=ort_ops, verify=verify
        )
    fused = {op: n for op, n in result.nodes.items() if op.endswith(("Gelu", "Normalization"))}
    lines = {
        "wrote": f"{result.path}, opset {result.opset}",
        "nodes": ", ".join(
            [f"{sum(result.nodes.values())} in all", *(f"{n} {op}" for op, n in fused.items())]
        ),
        **{name: f"[{', '.join(map(str, axes))}]" for name, axes in result.inputs.items()},
    }
    for label, text in lines.items():
        print(plain(f"{label}: {text}"))
    if result.error is not None:
        print(f"ONNX Runtime agrees with eager to {result.error:.1g} of the outputs' scale")
