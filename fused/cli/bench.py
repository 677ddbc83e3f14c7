"""`fused bench`: the unfused code beside the fused kernels, on this machine."""

from typing import Annotated

import typer

import fused
from fused.cli import options
from fused.cli.output import file_to_save, print_cases, show_and_save
from fused.cli.progress import progress_bar
from fused.errors import UsageError


def bench(
    pattern: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="PATTERN",
            show_default="headline",
            help="Words that must all match: a group (headline, sweep, floor, paddle, crossover, "
            "models, traffic, all), size, dtype, mode (forward, backward, out), or a regular "
            "expression to find in the name.",
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            "--model",
            metavar="MODEL",
            help="Time fused.optimize on this model, which is named as for `fused explain`.",
        ),
    ] = None,
    inputs: options.Inputs = None,
    peers: Annotated[
        bool,
        typer.Option(
            "--peers",
            help="Also time torch.compile, ONNX Runtime, and a copy or, for models, OpenVINO.",
        ),
    ] = False,
    threads: options.Threads = 1,
    device: options.OnDevice = options.Device.CPU,
    seconds: options.OptionalTime = None,
    output_format: options.OutputFormat = options.Format.TERMINAL,
    save: options.Save = None,
    list_only: options.ListOnly = False,
) -> None:
    """Time unfused code beside the fused kernels: latency, speed-up and memory.

    Example: fused bench sweep layer_norm float32 forward --peers --threads 2

    Exit status: 0 fine, 2 wrong use or set-up, 3 a case failed or none was measured.
    """
    words = " ".join(pattern or ())
    if list_only and model is not None:
        raise UsageError("--list names the built-in cases; leave out --model")
    if list_only:
        from fused.benchmarks.catalogue import select

        print_cases([case.name for case in select(words)], output_format)
        return
    path = file_to_save(save)
    with progress_bar() as report:
        report("loading torch", 0)
        comparison = fused.bench(
            words,
            model=model,
            inputs=inputs or (),
            peers=peers,
            threads=threads,
            seconds=seconds,
            device=device,
            progress=report,
        )
    show_and_save(comparison, output_format, path)
    raise typer.Exit(comparison.exit_status)
