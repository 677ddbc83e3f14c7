"""Streams of requests in which no shape comes twice. The models download their weights."""

import copy
import importlib
import itertools
import random
from functools import partial
from typing import Any

import torch

import fused
from fused.errors import UsageError

from ..case import EAGER, FUSED, Case, Implementation, Mode, PreparedStream, UnavailableError
from ..model_peers import ModelPeers, in_torch, served_in_place

MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
    "distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}
_BATCHES, _LENGTHS, _REQUESTS = range(1, 9), range(4, 36), 100
# Off the clock, so that every side has compiled for one sentence and for several.
_WARM_UP = ((3, 37), (1, 38), (2, 39))
Request = dict[str, torch.Tensor]


def _request(batch: int, length: int, ids: range, generator: torch.Generator) -> Request:
    """Sentences of varied length, padded to the longest."""
    lengths = torch.randint(2, length + 1, (batch, 1), generator=generator)
    lengths[0] = length
    return {
        "input_ids": torch.randint(ids.start, ids.stop, (batch, length), generator=generator),
        "attention_mask": (torch.arange(length) < lengths).long(),
    }


def requests_of(ids: range, count: int = _REQUESTS) -> tuple[list[Request], list[Request]]:
    """Those to warm up on, and those to time."""
    shapes = random.Random(0).sample(list(itertools.product(_BATCHES, _LENGTHS)), count)
    generator = torch.Generator().manual_seed(0)
    made = [_request(*shape, ids, generator) for shape in (*_WARM_UP, *shapes)]
    return made[: len(_WARM_UP)], made[len(_WARM_UP) :]


def _rounding_anew(model: torch.nn.Module) -> torch.nn.Module:
    """A copy that changes its embeddings' last bits at random, and so all later rounding."""
    twin, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)

    def nudge(_module: Any, _args: Any, rows: torch.Tensor) -> torch.Tensor:
        return rows.nextafter(rows * torch.randint(3, rows.shape, generator=generator))

    for module in twin.modules():
        if isinstance(module, torch.nn.Embedding):
            module.register_forward_hook(nudge)
    return twin


def _prepare(name: str, case: Case, device: torch.device) -> PreparedStream:
    if not hasattr(fused, "optimize_") or device.type != "cpu":
        raise UnavailableError("traffic is timed on the CPU, with a fused that has optimize_")
    try:
        model: Any = importlib.import_module("fused.graph.loading").load(name).model
    except UsageError as error:
        raise UnavailableError(str(error).partition("\n")[0]) from None
    if name.startswith("sentence-transformers/"):
        model = model.base_model  # A config may name a head that these do not have.
    warm_up, requests = requests_of(range(1000, 20_000), case.shape[0])

    def optimised() -> Implementation:
        side = in_torch(twin := copy.deepcopy(model), (), {})
        with side.turn():
            served_in_place(twin, lambda: [side.call(**request) for request in warm_up])
        return side

    return PreparedStream(
        {
            EAGER: partial(in_torch, model, (), {}),
            FUSED: optimised,
        },
        ModelPeers(model, (), warm_up[0]).for_any_shape(),
        warm_up,
        requests,
        exact=lambda: in_torch(copy.deepcopy(model).double(), (), {}),
        rounded_anew=lambda: in_torch(_rounding_anew(model), (), {}),
    )


CASES = [
    Case(
        f"{key}_traffic",
        (_REQUESTS,),
        "float32",
        Mode.FORWARD,
        frozenset({"traffic"}),
        partial(_prepare, name),  # type: ignore[arg-type]
    )
    for key, name in MODELS.items()
]
