"""Refuses calls that the captured graph would answer wrongly."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from fused.errors import UsageError
from fused.graph.nodes import dtype_name, value

# torch.export's name for the sub-module that checks sizes. It runs first in the graph.
GUARD = "_guards_fn"
_FIX = "capture the model again with such inputs, or use torch.compile(model, backend='fused')"


@dataclass(frozen=True)
class _TensorKind:
    dtype: torch.dtype
    rank: int
    device: str

    def __str__(self) -> str:
        return f"a {self.rank}-D {dtype_name(self.dtype)} tensor on {self.device}"


def _kind(argument: Any) -> _TensorKind | str:
    if isinstance(argument, torch.Tensor):
        return _TensorKind(argument.dtype, argument.ndim, argument.device.type)
    return "None" if argument is None else "a plain value"


def _autocast_state() -> dict[str, torch.dtype]:
    devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    return {device: torch.get_autocast_dtype(device) for device in devices}


class Guard(nn.Module):
    """torch.export checks sizes. This adds dtypes, ranks, devices, autocast and gradients."""

    def __init__(self, module: GraphModule, lost_backward: str | None) -> None:
        super().__init__()
        placeholders = module.graph.find_nodes(op="placeholder")
        self.inputs = [(node.name, _kind(value(node))) for node in placeholders]
        self.check_sizes: Callable[..., None] = getattr(module, GUARD).forward
        self.autocast = _autocast_state()
        self.lost_backward = lost_backward

    def forward(self, *arguments: Any) -> None:
        for (name, expected), argument in zip(self.inputs, arguments, strict=True):
            if _kind(argument) != expected:
                raise UsageError(
                    f"{name} is {_kind(argument)}, but was captured as {expected}; {_FIX}"
                )
        try:
            self.check_sizes(*arguments)
        except AssertionError as error:
            condition = str(error).removeprefix("Guard failed: ")
            raise UsageError(f"the captured graph holds only if {condition}; {_FIX}") from None
        if _autocast_state() != self.autocast:
            raise UsageError(
                "autocast is not set as it was when the model was captured; capture it inside "
                "the same autocast block, or use torch.compile(model, backend='fused')"
            )
        if self.lost_backward and torch.is_grad_enabled():
            raise UsageError(
                f"the model uses {self.lost_backward}, and torch.export drops that custom "
                "backward; call it under torch.no_grad(), or train with "
                "torch.compile(model, backend='fused')"
            )


def install_guards(module: GraphModule, training: bool | None, lost_backward: str | None) -> None:
    """`training` is the mode that the model was captured in, if it is known."""
    if hasattr(module, GUARD):
        setattr(module, GUARD, Guard(module, lost_backward))

    def train(mode: bool = True) -> GraphModule:
        if mode != training:
            raise UsageError(
                "dropout and batch norm are fixed as they were captured; call "
                f"{'train' if mode else 'eval'}() on the original model, and capture it again"
            )
        return module

    module.training = bool(training)
    # torch.export replaces both with methods that always raise.
    vars(module).update(train=train, eval=lambda: train(False))
