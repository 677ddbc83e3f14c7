"""One training step of a small encoder or decoder: loss, gradients and `torch.optim.SGD`."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..case import EAGER, FUSED, Case, Implementation, Mode, PreparedCase
from ..inputs import rotated
from ..networks import Tagger
from .graphs import installed_passes
from .models import installed_transformers

_CLASSES = 1000
_WORDS = 4096


class _Decoder(nn.Module):
    """One of transformers' language models, four layers deep and with random weights."""

    def __init__(self, kind: str, width: int) -> None:
        super().__init__()
        model_class = getattr(installed_transformers(), f"{kind}ForCausalLM")
        sizes = {"hidden_size": width, "intermediate_size": 11 * width // 4, "head_dim": width // 8}
        counts = {"num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 4}
        config = model_class.config_class(**sizes, **counts, vocab_size=_WORDS, use_cache=False)
        self.model = model_class(config)

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        loss: Tensor = self.model(tokens, labels=labels).loss
        return loss


def _prepare(build: Callable[[int], nn.Module], case: Case, device: torch.device) -> PreparedCase:
    passes = installed_passes()
    *tokens, width = case.shape
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        initial = build(width).to(device)
        batch = tuple(torch.randint(_CLASSES, tokens).to(device) for _ in range(2))

    def trainer(wrap: Callable[[nn.Module], Any]) -> Implementation:
        model = copy.deepcopy(initial)
        forward = wrap(model)
        # At a rate of zero the work is the same, and so is each step's result, to be checked.
        optimiser = torch.optim.SGD(
            model.parameters(), lr=0, momentum=0.9, nesterov=True, weight_decay=1e-4
        )

        def step() -> Tensor:
            optimiser.zero_grad()
            with torch.enable_grad():
                loss: Tensor = forward(*batch)
                loss.backward()
            optimiser.step()
            return loss.detach()

        def outputs(loss: Tensor) -> Sequence[Tensor]:
            return [loss, *(p.grad for p in model.parameters() if p.grad is not None)]

        step()  # torch.compile patches torch now, and not after another side's capture.
        return Implementation(step, outputs=outputs)

    def expected() -> Sequence[Tensor]:
        exact = trainer(lambda model: model.double())
        assert exact.outputs is not None
        return exact.outputs(exact.call())

    weights = sum(p.numel() for p in initial.parameters())
    tables = sum(m.weight.numel() for m in initial.modules() if isinstance(m, nn.Embedding))
    return PreparedCase(
        {
            EAGER: partial(trainer, lambda model: model),
            FUSED: partial(trainer, lambda model: passes.fuse(model, batch)),
        },
        expected,
        bytes_moved=4 * 4 * weights,  # Weights and momenta, each read and written.
        flops=6 * (weights - tables) * batch[0].numel(),
        peers={"torch.compile": partial(trainer, partial(torch.compile, dynamic=False))},
        is_model=True,
        arguments=batch,
        new_values=partial(rotated, *batch),
    )


def _case(
    name: str, shape: tuple[int, ...], build: Callable[[int], nn.Module], *groups: str
) -> Case:
    tags = frozenset({"training", *groups})
    return Case(name, shape, "float32", Mode.FORWARD, tags, partial(_prepare, build))


CASES = [
    _case("training_step", (8, 64, 128), partial(Tagger, classes=_CLASSES), "history"),
    *(
        _case(f"{kind.lower()}_step", shape, partial(_Decoder, kind))
        for kind in ("Llama", "Gemma")
        for shape in ((2, 32, 128), (4, 128, 256))
    ),
]
