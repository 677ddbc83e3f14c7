"""Times a model's forward in narrow formats, and finds what they lose."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

import fused
from fused.benchmarks.case import EAGER, FUSED
from fused.benchmarks.cases.traffic import requests_of
from fused.benchmarks.check import check_outputs
from fused.benchmarks.int8_peers import Int8Peers
from fused.benchmarks.model_peers import in_torch, tensors_of
from fused.errors import UsageError
from fused.graph.loading import load
from fused.harness import traffic
from fused.harness.models import losses
from fused.harness.models.formats import EXACT, Formats, row_parameters
from fused.harness.racing.entrants import build_peers
from fused.harness.racing.turns import time_implementations
from fused.measure.timing.timer import wall_clock
from fused.perf.comparison.model import Peer, Row
from fused.perf.comparison.paired import stretches
from fused.perf.comparison.rows import paired_row
from fused.runtime.kernels import precision

if TYPE_CHECKING:
    from benchmarks.case import Implementation

_EXACT = f"{FUSED} {EXACT}"
_TEXT_INPUTS = ["input_ids", "attention_mask"]
_PARAGRAPHS, _LONGEST = 48, 128
Request = tuple[Any, Any]


class NarrowRace:
    """One model, in float32 and each of `formats`. A text model also answers traffic."""

    def __init__(self, name: str, inputs: Sequence[str], formats: Formats, peers: bool) -> None:
        example, self._name, self._formats = load(name, inputs), name, formats
        model: Any = example.model
        if isinstance(model, torch.export.ExportedProgram):
            model = model.module()
        self._example = example.args, example.kwargs
        is_text = list(example.kwargs) == _TEXT_INPUTS
        self._tokenizer: Any = losses.tokenizer_of(name) if is_text else None
        # Each takes the inputs, and gives the outputs as tensors.
        self._sides = {EAGER: in_torch(model, (), {})}
        for label, each in {EXACT: precision.EXACT, **formats}.items():
            fast = fused.optimize(model, *self._example, **vars(each))
            self._sides[f"{FUSED} {label}"] = in_torch(fast, (), {})
        wanted = _answer(self._sides[EAGER], self._example)
        if not wanted[0].is_floating_point():
            raise UsageError("the loss is found from the first output, which must be of floats")
        dtype = str(wanted[0].dtype).removeprefix("torch.")
        check_outputs(_answer(self._sides[_EXACT], self._example), wanted, dtype)
        self._peers = Int8Peers(name, model, self._example, partial(self._prose, -_PARAGRAPHS))
        has_peers = peers and any(each.weights == "int8" for each in formats.values())
        self._rivals, self._absent = build_peers(self._peers.at(None) if has_peers else {})
        self._losses = self._find_losses(_measure_of(model, wanted[0], bool(self._tokenizer)))

    def _prose(self, first: int) -> list[Request]:
        """Or the example, for a model that takes no text."""
        if not self._tokenizer:
            return [self._example]
        options = {"return_tensors": "pt", "truncation": True, "max_length": _LONGEST}
        texts = losses.paragraphs()[first:][:_PARAGRAPHS]
        encoded = (self._tokenizer(text, **options) for text in texts)
        return [((), {key: each[key] for key in _TEXT_INPUTS}) for each in encoded]

    def _find_losses(self, measure: Callable[[Any], losses.Loss]) -> dict[str, losses.Loss]:
        requests = self._prose(0)
        exact = [_answer(self._sides[EAGER], request)[0] for request in requests]
        return {
            name: measure(zip(exact, (_answer(side, each)[0] for each in requests), strict=True))
            for name, side in (self._sides | self._rivals).items()
            if name not in (EAGER, _EXACT)
        }

    def rows(self, seconds: float) -> list[Row]:
        return [*self._at_one_shape(seconds), *(self._on_traffic() if self._tokenizer else ())]

    def _at_one_shape(self, seconds: float) -> list[Row]:
        (args, kwargs), inputs = self._example, tensors_of(self._example)
        fixed, absent = build_peers({name: self._peers.at(inputs)[name] for name in self._rivals})
        for peer in fixed.values():
            peer.call()
        ready = {
            name: replace(side, call=partial(side.call, *args, **kwargs))
            for name, side in self._sides.items()
        }
        times = time_implementations(ready | fixed, seconds, wall_clock())
        rounds = {name: stretches(each) for name, each in times.items()}
        shape = "x".join(map(str, inputs[0].shape))
        return [self._row(shape, label, rounds, absent) for label in self._formats]

    def _on_traffic(self) -> list[Row]:
        warm_up, requests = requests_of(
            range(len(self._tokenizer) // 30, len(self._tokenizer) // 2)
        )
        sides = self._sides | self._rivals
        traffic.times_in_turns(sides, warm_up)
        times = traffic.times_in_turns(sides, requests)
        rows = []
        for label in self._formats:
            row = self._row("traffic", label, traffic.means_of(times), [])
            shown = (f"{FUSED} {label}", *(peer.name for peer in row.peers if peer.measurement))
            spread = traffic.describe({name: times[name] for name in shown})
            rows.append(replace(row, note=f"{row.note}; {spread}"))
        return rows

    def _row(self, inputs: str, label: str, rounds: Any, absent: Sequence[Peer]) -> Row:
        ours, has_rivals = f"{FUSED} {label}", self._formats[label].weights == "int8"
        rivals = [name for name in self._rivals if has_rivals and name in rounds]
        shown = {FUSED: ours, **{side: side for side in (EAGER, _EXACT, *rivals)}}
        row = paired_row(
            f"{self._name} {inputs} {label}",
            {key: rounds[side] for key, side in shown.items()},
            base=EAGER,
            head=FUSED,
            floors=[_EXACT],
        )
        source = "English prose" if self._tokenizer else "the example input"
        note = "; ".join(f"{side}: {self._losses[side].words}" for side in (ours, *rivals))
        params = row_parameters(self._name, label, self._formats[label])
        params |= losses.figures_of(self._losses, ours, rivals)
        peers = (*row.peers, *[*self._absent, *absent] * has_rivals)
        return replace(row, note=f"on {source}, {note}", params=params, peers=peers)


def _answer(side: "Implementation", request: Request) -> Sequence[Tensor]:
    assert side.outputs is not None
    with side.turn():
        return side.outputs(side.call(*request[0], **request[1]))


def _measure_of(model: Any, output: Tensor, is_text: bool) -> Callable[[Any], losses.Loss]:
    """Logits by their tokens, hidden states by their mean, and anything else a row at a time."""
    if is_text and output.ndim == 3 and output.shape[-1] == model.config.vocab_size:
        return lambda pairs: losses.token_loss(losses.token_errors(a[0], b[0]) for a, b in pairs)

    def vectors(x: Tensor) -> Tensor:
        return x.mean(1) if is_text and x.ndim == 3 else torch.atleast_2d(x).flatten(1)

    return lambda pairs: losses.cosine_loss((vectors(a), vectors(b)) for a, b in pairs)
