"""Refuses calls that the captured graph would answer wrongly."""

import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from fused.errors import UsageError
from fused.graph.effects import Effects
from fused.graph.nodes import dtype_name, is_packed, is_tensor, op_name, value

# torch.export's name for the sub-module that checks sizes. It runs first in the graph.
GUARD = "_guards_fn"
_FIX = "capture the model again with such inputs, or use torch.compile(model, backend='fused')"


class GuardError(UsageError):
    """A size or a plain argument that the traced code path did not cover."""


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
        # `to` converts every weight, so one stands for all. A list keeps it out of state_dict.
        weights = itertools.islice(module.parameters(), 1)
        self.weights = [(weight, _kind(weight)) for weight in weights]
        self.autocast = _autocast_state()
        self.lost_backward = lost_backward

    def forward(self, *arguments: Any) -> None:
        for (name, expected), argument in zip(self.inputs, arguments, strict=True):
            if _kind(argument) != expected:
                raise UsageError(
                    f"{name} is {_kind(argument)}, but was captured as {expected}; {_FIX}"
                )
        if any(_kind(weight) != expected for weight, expected in self.weights):
            raise UsageError("the weights' dtype or device has changed; capture the model again")
        try:
            self.check_sizes(*arguments)
        except AssertionError as error:
            condition = str(error).removeprefix("Guard failed: ")
            raise GuardError(f"the captured graph holds only if {condition}; {_FIX}") from None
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


def install_guards(module: GraphModule, model: nn.Module | None, lost_backward: str | None) -> None:
    """`model` is what `module` was captured from, if that is known."""
    if hasattr(module, GUARD):
        setattr(module, GUARD, Guard(module, lost_backward))
    module.training = model is not None and model.training
    classes = {type(child) for child in model.modules()} if model is not None else ()
    is_fixed = model is None or any(map(_reads_training, classes))

    def train(mode: bool = True) -> GraphModule:
        if is_fixed and mode != module.training:
            raise UsageError(
                "dropout and batch norm are fixed as they were captured; call "
                f"{'train' if mode else 'eval'}() on the original model, and capture it again"
            )
        module.training = mode
        return module

    # torch.export replaces both with methods that always raise.
    vars(module).update(train=train, eval=lambda: train(False))


def pack_inputs(module: GraphModule) -> None:
    """Export drops a `contiguous()` that the example did not need, and a `view` may rely on it."""
    inputs = list(filter(is_tensor, module.graph.find_nodes(op="placeholder")))
    uses_strides = any(op_name(node) in ("view", "as_strided") for node in module.graph.nodes)
    packed = uses_strides and all(is_packed(value(node)) for node in inputs)
    # A write to an input must reach the caller's own tensor.
    if packed and not any(map(Effects(module.graph).is_written, inputs)):
        module.register_forward_pre_hook(_contiguous, with_kwargs=True)


def packs_inputs(module: GraphModule) -> bool:
    return _contiguous in module._forward_pre_hooks.values()


def _contiguous(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda x: x.contiguous(), (args, kwargs))


def _reads_training(module_type: type) -> bool:
    """Whether a method of this kind of module mentions `training`."""
    bases = (base for base in module_type.__mro__ if base is not nn.Module)
    methods = (method for base in bases for method in vars(base).values())
    return any(
        "training" in inspect.unwrap(method).__code__.co_names
        for method in methods
        if inspect.isfunction(method) and inspect.isfunction(inspect.unwrap(method))
    )
