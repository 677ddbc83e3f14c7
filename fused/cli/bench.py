"""`fused bench`: the unfused code beside the fused kernels, on this machine."""

from typing import Annotated

import typer

import fused
from fused.cli import options
from fused.cli.output import file_to_save, print_cases, show_and_save
from fused.cli.progress import progress_bar
from fused.errors import ExitStatus, UsageError


def bench(
    pattern: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="PATTERN",
            show_default="headline",
            help="Words that must all match: a group (headline, sweep, floor, paddle, crossover, "
            "models, traffic, all), size, dtype, mode (forward, backward, out), or a regular "
            "expression to find in the name. Or FILE.py, for the races that it defines, and then "
            "words to find in their names.",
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
    generate: Annotated[
        int | None,
        typer.Option(
            "--generate",
            metavar="TOKENS",
            help="Time this many new tokens of the model's generate, after a prompt of each "
            "--input (by default 1x16).",
        ),
    ] = None,
    weights: Annotated[
        list[str] | None,
        typer.Option(
            "--weights",
            metavar="FORMAT",
            help="Also time the model with bfloat16 or int8 weights, and say what that loses. With "
            "--generate, bfloat16-model casts the whole model. May be repeated.",
        ),
    ] = None,
    activations: Annotated[
        list[str] | None,
        typer.Option(
            "--activations",
            metavar="FORMAT",
            help="Also time the model with its products in bfloat16 or int8, and say what that "
            "loses. May be repeated.",
        ),
    ] = None,
    peers: Annotated[
        bool,
        typer.Option(
            "--peers",
            help="Also time torch.compile, ONNX Runtime, and a copy or, for models, OpenVINO. For "
            "generation, torch.compile, CTranslate2 and llama.cpp.",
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

    Exit status: 0 fine, 2 wrong use or set-up, 3 a case failed or was wrong, or none ran.
    """
    words = " ".join(pattern or ())
    if list_only and model is not None:
        raise UsageError("--list names the built-in cases; leave out --model")
    if list_only:
        print_cases(_case_names(words), output_format)
        return
    path = file_to_save(save)
    with progress_bar() as report:
        report("loading torch", 0)
        comparison = fused.bench(
            words,
            model=model,
            inputs=inputs or (),
            generate=generate,
            weights=weights or (),
            activations=activations or (),
            peers=peers,
            threads=threads,
            seconds=seconds,
            device=device,
            progress=report,
        )
    show_and_save(comparison, output_format, path)
    is_wrong = any(row.differs for row in comparison.rows)
    raise typer.Exit(ExitStatus.INCOMPLETE if is_wrong else comparison.exit_status)


def _case_names(pattern: str) -> list[str]:
    from fused.benchmarks.catalogue import select
    from fused.harness.racing.files import file_in, races_in

    if own := file_in(pattern):
        with races_in(*own) as definitions:
            return [case.name for each in definitions for case in each.cases]
    return [case.name for case in select(pattern)]
