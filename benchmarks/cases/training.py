"""One training step of a small encoder: loss, gradients and `torch.optim.SGD`."""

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

_CLASSES = 1000


def _prepare(case: Case, device: torch.device) -> PreparedCase:
    passes = installed_passes()
    *tokens, width = case.shape
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        initial = Tagger(width, _CLASSES).to(device)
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

        return Implementation(step, outputs=outputs)

    def expected() -> Sequence[Tensor]:
        exact = trainer(lambda model: model.double())
        assert exact.outputs is not None
        return exact.outputs(exact.call())

    weights = sum(p.numel() for p in initial.parameters())
    return PreparedCase(
        {
            EAGER: partial(trainer, lambda model: model),
            FUSED: partial(trainer, lambda model: passes.fuse(model, batch)),
        },
        expected,
        bytes_moved=4 * 4 * weights,  # Weights and momenta, each read and written.
        flops=6 * (weights - initial.embedding.weight.numel()) * batch[0].numel(),
        peers={"torch.compile": partial(trainer, partial(torch.compile, dynamic=False))},
        is_model=True,
        arguments=batch,
        new_values=partial(rotated, *batch),
    )


_GROUPS = frozenset({"training", "history"})
CASES = [Case("training_step", (8, 64, 128), "float32", Mode.FORWARD, _GROUPS, _prepare)]
