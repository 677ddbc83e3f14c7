"""Times a model's forward with narrow weights, and finds what they lose."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

import fused
from fused.benchmarks.case import EAGER, FUSED
from fused.benchmarks.check import check_outputs
from fused.benchmarks.model_peers import ModelPeers, in_torch, tensors_of
from fused.errors import UsageError
from fused.graph.loading import load
from fused.harness.models import losses
from fused.harness.racing.entrants import build_peers
from fused.harness.racing.turns import time_implementations
from fused.measure.timing.timer import wall_clock
from fused.perf.comparison.model import Row
from fused.perf.comparison.paired import stretches
from fused.perf.comparison.rows import paired_row

if TYPE_CHECKING:
    from benchmarks.case import Implementation

_EXACT, _PEER = f"{FUSED} float32", "ONNX Runtime int8"
_TEXT_INPUTS = ["input_ids", "attention_mask"]
_PARAGRAPHS, _LONGEST = 48, 128


def narrow_rows(
    name: str, inputs: Sequence[str], formats: Sequence[str], peers: bool, seconds: float
) -> list[Row]:
    example = load(name, inputs)
    model: Any = example.model
    args, kwargs = example.args, example.kwargs
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    tokenizer = losses.tokenizer_of(name) if list(kwargs) == _TEXT_INPUTS else None
    # Each takes the inputs, and gives the outputs as tensors.
    sides = {EAGER: in_torch(model, (), {})}
    for weights in (None, *formats):
        fast = fused.optimize(model, args, kwargs, weights=weights)
        sides[f"{FUSED} {weights or 'float32'}"] = in_torch(fast, (), {})
    requests = _sentences(tokenizer) if tokenizer else [(args, kwargs)]
    wanted = _answer(sides[EAGER], args, kwargs)
    dtype = str(wanted[0].dtype).removeprefix("torch.")
    if not wanted[0].is_floating_point():
        raise UsageError("the loss is found from the model's first output, which must be of floats")
    check_outputs(_answer(sides[_EXACT], args, kwargs), wanted, dtype)
    quantised = {_PEER: lambda: ModelPeers(model, args, kwargs).in_int8()}
    built, absent = build_peers(quantised if peers and "int8" in formats else {})
    sides |= built
    exact = [_answer(sides[EAGER], *request)[0] for request in requests]
    measure = _measure_of(model, wanted[0], tokenizer is not None)
    lost = {
        side: measure(
            zip(exact, (_answer(sides[side], *each)[0] for each in requests), strict=True)
        )
        for side in sides.keys() - {EAGER, _EXACT}
    }
    ready = {
        s: replace(each, call=partial(each.call, *args, **kwargs)) for s, each in sides.items()
    }
    times = time_implementations(ready, seconds, wall_clock())
    shape = "x".join(map(str, tensors_of((args, kwargs))[0].shape))
    source = "English prose" if tokenizer else "the example input"
    rows = []
    for weights in formats:
        ours, rivals = f"{FUSED} {weights}", [_PEER] * (weights == "int8" and _PEER in sides)
        shown = {FUSED: ours, **{side: side for side in (EAGER, _EXACT, *rivals)}}
        rounds = {key: stretches(times[side]) for key, side in shown.items()}
        row = paired_row(
            f"{name} {shape} {weights}", rounds, base=EAGER, head=FUSED, floors=[_EXACT]
        )
        note = "; ".join(f"{side}: {lost[side].words}" for side in (ours, *rivals))
        params = {"model": name, "weights": weights, **lost[ours].figures}
        peers_shown = (*row.peers, *absent * (weights == "int8"))
        rows.append(replace(row, note=f"on {source}, {note}", params=params, peers=peers_shown))
    return rows


def _sentences(tokenizer: Any) -> list[tuple[Any, Any]]:
    options = {"return_tensors": "pt", "truncation": True, "max_length": _LONGEST}
    encoded = (tokenizer(text, **options) for text in losses.paragraphs()[:_PARAGRAPHS])
    return [((), {key: each[key] for key in _TEXT_INPUTS}) for each in encoded]


def _answer(side: "Implementation", args: Any, kwargs: Any) -> Sequence[Tensor]:
    assert side.outputs is not None
    with side.turn():
        return side.outputs(side.call(*args, **kwargs))


def _measure_of(model: Any, output: Tensor, is_text: bool) -> Callable[[Any], losses.Loss]:
    """Logits by their tokens, hidden states by their mean, and anything else a row at a time."""
    if is_text and output.ndim == 3 and output.shape[-1] == model.config.vocab_size:
        return lambda pairs: losses.token_loss(losses.token_errors(a[0], b[0]) for a, b in pairs)

    def vectors(x: Tensor) -> Tensor:
        return x.mean(1) if is_text and x.ndim == 3 else torch.atleast_2d(x).flatten(1)

    return lambda pairs: losses.cosine_loss((vectors(a), vectors(b)) for a, b in pairs)
