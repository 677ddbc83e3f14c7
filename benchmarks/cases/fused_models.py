"""Pretrained models, as they are and through `fused.fuse`. These download their weights."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fused.errors import UsageError

from ..case import EAGER, FUSED, Case, Implementation, Mode, PreparedCase, UnavailableError
from ..inputs import rotated
from .graphs import installed_passes

_TEXT = ((1, 16), (1, 128))
_MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", _TEXT),
    "bert": ("google-bert/bert-base-uncased", _TEXT),
    "distilgpt2": ("distilbert/distilgpt2", _TEXT),
    "vit": ("google/vit-base-patch16-224", ((1, 3, 224, 224),)),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", _TEXT),
}


def _prepare(name: str, case: Case, device: torch.device) -> PreparedCase:
    passes = installed_passes()
    try:
        example = importlib.import_module("fused.graph.loading").load(name, [case.size])
    except UsageError as error:
        raise UnavailableError(str(error).partition("\n")[0]) from None
    model = example.model.to(device)
    inputs = {key: tensor.to(device) for key, tensor in example.kwargs.items()}

    def first_output(module: Callable[..., Any]) -> Tensor:
        with torch.no_grad():
            result: Tensor = module(**inputs)[0]
        return result

    return PreparedCase(
        {
            EAGER: lambda: Implementation(partial(first_output, model)),
            FUSED: lambda: Implementation(partial(first_output, passes.fuse(model, (), inputs))),
        },
        expected=lambda: [first_output(model)],
        bytes_moved=sum(p.nbytes for p in model.parameters()),
        flops=0,
        is_model=True,
        arguments=tuple(inputs.values()),
        new_values=partial(rotated, *inputs.values()),
    )


CASES = [
    Case(
        f"fuse_{key}", shape, "float32", Mode.FORWARD, frozenset({"fuse"}), partial(_prepare, name)
    )
    for key, (name, shapes) in _MODELS.items()
    for shape in shapes
]
