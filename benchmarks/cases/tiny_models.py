"""Models so small that what `fused.fuse` spends around their ops shows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..case import EAGER, FUSED, Case, Implementation, Mode, PreparedCase
from ..model_peers import tensors_of
from ..networks import PyTextGelu
from .graphs import installed_passes


class _TwoOps(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.sin().cumsum(-1)


class _Gate(nn.Module):
    """It is called by keyword, slices, and returns a dictionary."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.both, self.width = nn.Linear(width, 2 * width), width

    def forward(self, *, x: Tensor, scale: float) -> dict[str, Tensor]:
        both = self.both(x)
        return {"value": both[:, : self.width] * scale, "gate": both[:, self.width :].sigmoid()}


def _mlp(activation: Callable[[], nn.Module], width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 2 * width), activation(), nn.Linear(2 * width, width))


def _convolutional(_: int) -> nn.Module:
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 4))


def _encoder_layer(width: int) -> nn.Module:
    return nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0, batch_first=True)


_ROWS, _TOKENS = (4, 32), (2, 8, 32)
# Each with its input's shape, and made from that shape's last size.
_MODELS: dict[str, tuple[tuple[int, ...], Callable[[int], Any]]] = {
    "function": (_ROWS, lambda _: lambda x: (x @ x.t()).relu()),
    "pair": (_ROWS, lambda _: lambda x: (x * x).sin()),
    "two_ops": (_ROWS, lambda _: _TwoOps()),
    "linear": (_ROWS, lambda width: nn.Linear(width, width)),
    "layer_norm": (_ROWS, nn.LayerNorm),
    "softmax": (_ROWS, lambda _: partial(F.softmax, dim=-1)),
    "relu_mlp": (_ROWS, partial(_mlp, nn.ReLU)),
    "gelu_mlp": (_ROWS, partial(_mlp, nn.GELU)),
    "spelled_mlp": (_ROWS, partial(_mlp, PyTextGelu)),
    "gate": (_ROWS, _Gate),
    "convolutional": ((1, 3, 12, 12), _convolutional),
    "gru": (_TOKENS, lambda width: nn.GRU(width, width, batch_first=True)),
    "encoder_layer": (_TOKENS, _encoder_layer),
}


def _prepare(build: Callable[[int], Any], case: Case, device: torch.device) -> PreparedCase:
    passes, trains = installed_passes(), case.mode is Mode.BACKWARD
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model, x = build(case.shape[-1]), torch.randn(case.shape).to(device).requires_grad_(trains)
    weights = list(model.eval().to(device).parameters()) if isinstance(model, nn.Module) else []
    args, kwargs = ((), {"x": x, "scale": 0.5}) if isinstance(model, _Gate) else ((x,), {})
    mode = partial(torch.set_grad_enabled, trains)

    def side(module: Callable[..., Any]) -> Implementation:
        def step() -> tuple[Tensor, ...]:
            result = module(*args, **kwargs)
            y = result if isinstance(result, Tensor) else tensors_of(result)[0]
            return y.detach(), *torch.autograd.grad(y, [x, *weights], y.detach())

        return Implementation(
            step if trains else partial(module, *args, **kwargs), mode, tensors_of
        )

    def expected() -> list[Tensor]:
        with mode():
            return tensors_of(side(model).call())

    return PreparedCase(
        {
            EAGER: partial(side, model),
            FUSED: lambda: side(mode()(passes.fuse)(model, args, kwargs)),
        },
        expected,
        bytes_moved=sum(tensor.nbytes for tensor in (x, *weights)),
        flops=0,
        is_model=True,
        arguments=(x,),
    )


CASES = [
    Case(f"tiny_{name}", shape, "float32", mode, frozenset({"tiny"}), partial(_prepare, build))
    for name, (shape, build) in _MODELS.items()
    for mode in (Mode.FORWARD, Mode.BACKWARD)
]
