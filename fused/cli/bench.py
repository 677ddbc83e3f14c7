"""`fused bench`: the unfused code beside the fused kernels, on this machine."""

import json
import os
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

import fused
from fused.cli.explain import InputOption
from fused.cli.options import (
    Device,
    DeviceOption,
    Format,
    FormatOption,
    ThreadsOption,
    parse_duration,
    progress_bar,
)
from fused.errors import UsageError
from fused.files import write_text

_SAVE_FOLDER = Path("results/bench")


def bench(
    pattern: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="PATTERN",
            show_default="headline",
            help="Words that must all match: a group (headline, sweep, floor, paddle, crossover, "
            "models, all), size, dtype, mode (forward, backward, out), or a regular expression to "
            "find in the name.",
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
    inputs: InputOption = None,
    peers: Annotated[
        bool,
        typer.Option(
            "--peers",
            help="Also time torch.compile, ONNX Runtime, and a copy or, for models, OpenVINO.",
        ),
    ] = False,
    threads: ThreadsOption = 1,
    device: DeviceOption = Device.CPU,
    seconds: Annotated[
        float | None,
        typer.Option(
            "--time",
            parser=parse_duration,
            metavar="TIME",
            show_default="1s, down to 0.15s for many cases",
            help="The least time spent timing each case.",
        ),
    ] = None,
    output_format: FormatOption = Format.TERMINAL,
    save: Annotated[
        bool, typer.Option("--save", help=f"Also store the run as JSON in {_SAVE_FOLDER}/.")
    ] = False,
    list_only: Annotated[
        bool, typer.Option("--list", help="Name the matching cases, and run nothing.")
    ] = False,
) -> None:
    """Time unfused code beside the fused kernels: latency, speed-up and memory.

    Example: fused bench sweep layer_norm float32 forward --peers --threads 2
    """
    from fused.perf.render import show

    words = " ".join(pattern or ())
    if list_only and model is not None:
        raise UsageError("--list names the built-in cases; leave out --model")
    if list_only:
        _list_cases(words, output_format)
        return
    if save:
        _check_can_save()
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
    try:
        show(comparison, output_format)
    finally:
        if save:
            path = _SAVE_FOLDER / f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}.json"
            write_text(path, comparison.to_json())
            print(f"saved {path}", file=sys.stderr)
    raise typer.Exit(comparison.exit_status)


def _check_can_save() -> None:
    """Before the run, so that it is not wasted."""
    nearest = next(path for path in (_SAVE_FOLDER, *_SAVE_FOLDER.parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UsageError(
            f"cannot save in {_SAVE_FOLDER}: {nearest.absolute()} is not a writable folder; "
            "run from another folder, or redirect --format json"
        )


def _list_cases(pattern: str, output_format: Format) -> None:
    from fused.benchmarks.catalogue import select

    names = [case.name for case in select(pattern)]
    if output_format is Format.JSON:
        print(json.dumps({"format": "fused-cases", "version": 1, "cases": names}, indent=1))
    else:
        line = "- `{}`" if output_format is Format.MARKDOWN else "{}"
        print("\n".join(map(line.format, names)))
