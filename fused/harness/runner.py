"""`fused bench`: runs the built-in cases, a model, or the races of a file."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch

import fused
from fused.benchmarks.case import EAGER, FUSED, UnavailableError
from fused.benchmarks.cases.models import users_case
from fused.benchmarks.catalogue import select
from fused.benchmarks.gpu import current_gpu
from fused.benchmarks.process import CPU, measuring_with
from fused.errors import UsageError
from fused.harness.allocator import one_allocator
from fused.harness.case_races import case_row, race_case
from fused.harness.models.formats import lossy_formats
from fused.harness.models.requests import model_rows
from fused.harness.racing.files import clean_commit, file_in, run_file
from fused.harness.racing.running import Progress, common_name, comparison_of, measure_rows
from fused.harness.summary import summarise
from fused.machine import describe_gpus
from fused.perf.comparison.comparison import Comparison
from fused.perf.comparison.model import Row, Side

if TYPE_CHECKING:  # mypy knows that folder only by its name in a checkout.
    from benchmarks.case import Case

# By default the cases share this much timing, each getting no less and no more than the bounds.
_SHARED_SECONDS = 15.0
_LEAST_SECONDS, _MOST_SECONDS = 0.15, 1.0
GPU_NOTE = (
    "Times are the kernels' alone, from a cold L2 cache; 'launch' is the host's time. "
    "A whole model's time is the longer of the two."
)


def bench(
    pattern: str = "",
    *,
    model: str | None = None,
    inputs: Sequence[str] = (),
    generate: int | None = None,
    weights: Sequence[str] = (),
    activations: Sequence[str] = (),
    peers: bool = False,
    threads: int = 1,
    seconds: float | None = None,
    device: str = "cpu",
    progress: Callable[[str, float], None] | None = None,
) -> Comparison:
    """Run the cases that `pattern` selects, as `fused bench` does; by default the headline set.

    `peers` adds torch.compile, ONNX Runtime and a plain copy. `seconds` is the least time spent
    timing each case. `progress` is called with each case's name and the fraction done.
    `model` and `inputs`, written as for `fused explain`, time `fused.optimize` on that model.
    `generate` times that many new tokens instead, after a prompt of each shape in `inputs`.
    `weights` are narrow formats to time as well, each with what it loses. So are `activations`,
    which multiply weights of the same type.
    A pattern that starts with `FILE.py` runs the races that the file defines.
    An interrupt ends the run, and returns what was measured.
    With `device="cuda"` the times are the kernels' alone, and the launches' stand beside them.

    >>> fused.bench("bias_gelu 128x768 float32 forward", peers=True).to_frame()  # doctest: +SKIP
    """
    if model is None and (inputs or weights or activations or generate is not None):
        raise UsageError(
            "inputs, formats and generation are those of a model; name one with --model"
        )
    if model is not None and pattern.strip():
        raise UsageError("give either a pattern or a model, not both")
    if model is not None and device != "cpu":
        raise UsageError("your own model is timed on the CPU only; leave out --device")
    cores = os.cpu_count() or 1
    if not 1 <= threads <= cores:
        raise UsageError(f"threads must be from 1 to this machine's {cores}, not {threads}")
    progress = progress or _unseen
    if own := file_in(pattern):
        if device != "cpu":
            raise UsageError("a race runs where its inputs are; leave out --device")
        with measuring_with(threads):
            return run_file(*own, peers, seconds, progress)
    if seconds is not None and not 0 <= seconds < math.inf:
        raise UsageError(f"seconds must be finite and not negative, not {seconds}")
    if model is not None and (weights or activations or generate is not None):
        formats = lossy_formats(weights, activations, generate is not None)
        seconds = _MOST_SECONDS if seconds is None else seconds
        with measuring_with(threads), one_allocator():
            rows, notes = model_rows(model, inputs, generate, formats, peers, seconds, progress)
            return _table(rows, EAGER, CPU, notes)
    cases = select(pattern) if model is None else [users_case(model, inputs)]
    if seconds is None:
        seconds = min(max(_SHARED_SECONDS / len(cases), _LEAST_SECONDS), _MOST_SECONDS)
    with measuring_with(threads):
        return run_cases(cases, _device(device), peers=peers, seconds=seconds, progress=progress)


def _device(name: str) -> torch.device:
    if name not in ("cpu", "cuda"):
        raise UsageError(f"device must be 'cpu' or 'cuda', not {name!r}")
    try:
        device: torch.device = CPU if name == "cpu" else current_gpu()
    except UnavailableError as reason:
        raise UsageError(f"cannot measure on cuda: {reason}; see `fused doctor`") from None
    return device


def _unseen(name: str, done: float) -> None:
    """Progress that nobody asked for."""


def run_cases(
    cases: Sequence[Case],
    device: torch.device,
    *,
    peers: bool,
    seconds: float,
    progress: Progress = _unseen,
) -> Comparison:
    base = common_name((case.baseline for case in cases), "baseline")
    races = [(race_case(case), partial(case_row, case, device, peers, seconds)) for case in cases]
    rows = measure_rows(races, progress)
    for i, (case, row) in enumerate(zip(cases, rows, strict=False)):
        if row.base and case.baseline != base:
            notes = filter(None, (f"the baseline is {case.baseline}", row.note))
            rows[i] = replace(row, note="; ".join(notes))
    summary = summarise(list(zip(cases, rows, strict=False)))
    return _table(rows, base, device, [*summary, *([GPU_NOTE] if device != CPU else [])])


def _table(rows: list[Row], base: str, device: torch.device, notes: Sequence[str]) -> Comparison:
    root = Path(fused.__file__).parent.parent
    # A wheel may lie in the checkout of another project.
    commit = clean_commit(root, "--", "fused", "benchmarks") if (root / ".git").exists() else None
    table = comparison_of(rows, Side(base), Side(FUSED, commit), notes)
    gpu = describe_gpus(torch.cuda.get_device_name(device)) if device != CPU else None
    assert table.machine is not None
    machine = replace(table.machine, isa=fused.ops.instruction_set(), device=gpu)
    return replace(table, machine=machine)
