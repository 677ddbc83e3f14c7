"""Prints what `fused.optimize` costs and how close it comes to eager, on the pretrained models.

Example: python -m tools.model_checks minilm bert
"""

import argparse
import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fused
from fused.benchmarks.cases.models import PRETRAINED
from fused.benchmarks.memory import probe_memory
from fused.benchmarks.model_peers import tensors_of
from fused.graph.loading import load

_COLUMNS = (
    *("Model", "`optimize`", "Error", "With padding", "Allocations / outputs"),
    *("Arena", "÷ its bound", "Eager's peak", "Packed weights", "Model's weights"),
)
_OTHER_TEXT_SHAPES = ((1, 7), (3, 37), (2, 300))
_OTHER_IMAGE_BATCHES = (2, 3)
_SHAPES, _REPORT_EVERY = 1000, 250


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:.1f} MiB"


def _padded_text(model: Any, batch: int, length: int) -> dict[str, Tensor]:
    mask = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
    ids = torch.randint(model.config.vocab_size, (batch, length))
    return {"input_ids": ids, "attention_mask": mask.long()}


def _other_inputs(model: Any, example: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    if "input_ids" not in example:
        ((name, images),) = example.items()
        yield from ({name: torch.randn(n, *images.shape[1:])} for n in _OTHER_IMAGE_BATCHES)
        return
    for shape in _OTHER_TEXT_SHAPES:
        inputs = _padded_text(model, *shape)
        yield inputs
        yield {**inputs, "attention_mask": inputs["attention_mask"].flip(1)}


def _errors(model: Any, fast: Any, inputs: dict[str, Tensor]) -> Iterator[Tensor]:
    """For each output, relative to its largest element: without the padding, and with it."""
    mask = inputs.get("attention_mask")
    for got, wanted in zip(tensors_of(fast(**inputs)), tensors_of(model(**inputs)), strict=True):
        error = (got - wanted).abs() / wanted.abs().max()
        unpadded = error[mask.bool()] if mask is not None and error.dim() == 3 else error
        yield torch.stack([unpadded.max(), error.max()])


def _row(key: str) -> list[str]:
    example = load(PRETRAINED[key][0])
    model: Any = example.model
    inputs, start = example.kwargs, time.perf_counter()
    fast = fused.optimize(model, (), inputs)
    seconds = time.perf_counter() - start
    with torch.inference_mode():
        outputs, plan = tensors_of(fast(**inputs)), fast.memory_plan(**inputs)
        allocations = probe_memory(lambda: fast(**inputs)).allocations
        eager_peak = probe_memory(lambda: model(**inputs)).peak_bytes
        errors = [e for other in _other_inputs(model, inputs) for e in _errors(model, fast, other)]
    return [
        key,
        f"{seconds:.1f} s",
        *(f"{error:.0e}" for error in torch.stack(errors).amax(0)),
        f"{allocations} / {len(outputs)}",
        _mebibytes(plan.size),
        f"{plan.size / plan.lower_bound:.2f}",
        _mebibytes(eager_peak),
        _mebibytes(fast.held_memory().packed_weights),
        _mebibytes(sum(weight.nbytes for weight in model.parameters())),
    ]


def _resident_bytes() -> int:
    return int(Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0]) << 10


def _print_growth() -> None:
    example = load(PRETRAINED["minilm"][0])
    fast = fused.optimize(example.model, (), example.kwargs)
    shapes = list(itertools.product(range(1, 11), range(2, 2 + _SHAPES // 10)))
    for count, index in enumerate(torch.randperm(len(shapes)).tolist(), 1):
        fast(**_padded_text(example.model, *shapes[index]))
        if count % _REPORT_EVERY == 0:
            print(f"minilm after {count} shapes: {_mebibytes(_resident_bytes())} resident")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(PRETRAINED)}; by default all")
    parser.add_argument(
        "--growth", action="store_true", help=f"instead, follow memory over {_SHAPES} shapes"
    )
    options = parser.parse_args()
    if unknown := set(options.models) - PRETRAINED.keys():
        parser.error(f"there is no model {min(unknown)}; choose from {', '.join(PRETRAINED)}")
    torch.manual_seed(0)
    if options.growth:
        _print_growth()
        return
    head = [_COLUMNS, ["---", *["--:"] * (len(_COLUMNS) - 1)]]
    for row in itertools.chain(head, map(_row, options.models or PRETRAINED)):
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
