"""Refuses calls that the captured graph would answer wrongly."""

import inspect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from fused.errors import UsageError
from fused.graph.nodes.effects import Effects
from fused.graph.nodes.values import dtype_name, is_packed, is_tensor, op_name, value

# torch.export's name for the sub-module that checks sizes. It runs first in the graph.
GUARD = "_guards_fn"
_FIX = "capture the model again with such inputs, or use torch.compile(model, backend='fused')"


class FallbackWarning(RuntimeWarning):
    """The captured graph does not cover a call, so the original model answered it.

    Example:
        >>> import warnings
        >>> warnings.simplefilter("error", fused.graph.FallbackWarning)
    """


class CaptureWarning(UserWarning):
    """The answers are right, but the capture is not what the caller is likely to expect.

    Example:
        >>> import warnings
        >>> warnings.simplefilter("error", fused.graph.CaptureWarning)
    """


class UncoveredError(UsageError):
    """A call that the graph might answer wrongly."""

    def __init__(self, message: str, another_capture_serves: bool = True) -> None:
        super().__init__(message)
        self.another_capture_serves = another_capture_serves


class GuardError(UncoveredError):
    """A size or a plain argument that the traced code path did not cover."""


def aliases_in(arguments: Sequence[Any]) -> tuple[int, ...]:
    """For each argument, the first place at which that tensor stands. Empty if none repeats."""
    first: dict[int, int] = {}
    places = tuple(
        first.setdefault(id(given), place) if isinstance(given, torch.Tensor) else place
        for place, given in enumerate(arguments)
    )
    return () if places == tuple(range(len(places))) else places


class KeyOrder:
    """A graph takes keywords and a dictionary's entries by name, but its model may go by order."""

    def __init__(self, signature: inspect.Signature, args: Any, kwargs: Any) -> None:
        self._parameters = set(signature.parameters)
        self._example = self._of(args, kwargs)
        self.matters = bool(self._example)

    def _of(self, args: Any, kwargs: Any) -> list[list[Any]]:
        found = [[name for name in kwargs if name not in self._parameters]]
        pending = [*args, *(kwargs[name] for name in sorted(kwargs))]
        for given in pending:
            if isinstance(given, dict):
                found.append(list(given))
                pending += (given[key] for key in sorted(given, key=str))
            elif isinstance(given, list | tuple):
                pending += given
        return [keys for keys in found if len(keys) > 1]

    def check(self, args: Any, kwargs: Any) -> None:
        pairs = zip(self._example, self._of(args, kwargs), strict=False)
        if any(was != now and set(was) == set(now) for was, now in pairs):
            raise UncoveredError("keywords, or a dictionary's keys, are in another order")


def _zero_axes(argument: Any) -> tuple[int, ...]:
    if not isinstance(argument, torch.Tensor) or argument.numel():
        return ()
    return tuple(axis for axis, size in enumerate(argument.shape) if size == 0)


def _requires_grad(inputs: Sequence[Any]) -> tuple[bool, ...]:
    return tuple(getattr(given, "requires_grad", False) for given in inputs)


def _number_types(inputs: Sequence[Any]) -> list[type]:
    """Export takes 2.0 for 2, and 1 for True."""
    return [type(given) for given in inputs if isinstance(given, int | float)]


def _layout(argument: Any) -> object:
    if not isinstance(argument, torch.Tensor) or argument.layout != torch.strided:
        return None
    ones = [size == 1 for size in argument.shape]
    return argument.is_contiguous() or argument.stride(), ones


@dataclass(frozen=True)
class Assumptions:
    """What a trace takes for granted of its inputs, with no guard from torch."""

    aliases: tuple[int, ...]
    zeros: tuple[tuple[int, ...], ...]  # each input's axes of size 0
    number_types: list[type]
    # Only if the model asked about strides, or writes to what might be a copy.
    layouts: tuple[object, ...] | None
    requires_grad: tuple[bool, ...] | None  # only if the model asked
    # Whether sizes of 0 or 1 were settled by us, and not by a branch in the model's code.
    settles_sizes: bool

    @classmethod
    def of(
        cls, inputs: Sequence[Any], minds_layout: bool, minds_gradients: bool, squeezes: bool
    ) -> "Assumptions":
        layouts = tuple(map(_layout, inputs)) if minds_layout else None
        zeros = tuple(map(_zero_axes, inputs))
        return cls(
            aliases_in(inputs),
            zeros,
            _number_types(inputs),
            layouts,
            _requires_grad(inputs) if minds_gradients else None,
            squeezes or any(zeros),
        )

    def check(self, inputs: Sequence[Any]) -> None:
        if aliases_in(inputs) != self.aliases:
            raise UncoveredError("which inputs are one tensor differs from the example")
        if _number_types(inputs) != self.number_types:
            raise UncoveredError("a number has another type than in the example")
        # Tracing takes a free size to be positive.
        if (zeros := tuple(map(_zero_axes, inputs))) != self.zeros:
            if any(zeros):  # Eager has next to nothing to do.
                raise UncoveredError("an input is empty", another_capture_serves=False)
            raise UncoveredError("an input was empty in the example")
        if self.requires_grad is not None and _requires_grad(inputs) != self.requires_grad:
            raise UncoveredError("the model asks whether an input requires gradients")
        if self.layouts is not None and tuple(map(_layout, inputs)) != self.layouts:
            raise UncoveredError("the model depends on its inputs' strides, which have changed")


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


def autocast_state() -> dict[str, torch.dtype]:
    devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    return {device: torch.get_autocast_dtype(device) for device in devices}


class Guard(nn.Module):
    """torch.export checks sizes. This adds dtypes, ranks, devices, autocast and gradients."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__()
        self.lost_backward: str | None = None
        self.loses_tensor_hook = False
        self.unchecked: str | None = None  # This and the next are as in TraceWatch.
        self.unhidden: set[int] = set()
        self.assumptions: Assumptions | None = None
        self.fixed_sizes: str | None = None  # why only the example's sizes are served
        # Why the graph no longer stands for its model, while there is one to ask.
        self.staleness: Callable[[], str | None] | None = None
        self.refusal = ""
        placeholders = module.graph.find_nodes(op="placeholder")
        self.inputs = [(node.name, _kind(value(node))) for node in placeholders]
        self.check_sizes: Callable[..., None] = (
            getattr(module, GUARD).forward if placeholders else _no_check
        )
        # `to` converts every weight, so one stands for all. A list keeps it out of state_dict.
        weights = itertools.islice(module.parameters(), 1)
        self.weights = [(weight, _kind(weight)) for weight in weights]
        self.autocast = autocast_state()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no model to follow or to fall back on."""
        refusal = self.refusal or (self.staleness and self.staleness())
        state: dict[str, Any] = super().__getstate__()
        return state | {"staleness": None, "refusal": refusal}

    def forward(self, *arguments: Any) -> None:
        for (name, expected), argument in zip(self.inputs, arguments, strict=True):
            if _kind(argument) != expected:
                raise UsageError(
                    f"{name} is {_kind(argument)}, but was captured as {expected}; {_FIX}"
                )
        if any(_kind(weight) != expected for weight, expected in self.weights):
            raise UsageError("the weights' dtype or device has changed; capture the model again")
        self._check_assumptions(arguments)
        try:
            self.check_sizes(*arguments)
        except AssertionError as error:
            condition = str(error).removeprefix("Guard failed: ")
            advice = self.fixed_sizes or _FIX
            raise GuardError(
                f"the captured graph holds only if {condition}; {advice}",
                self.assumptions is not None and self.assumptions.settles_sizes,
            ) from None
        if autocast_state() != self.autocast:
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

    def _check_assumptions(self, arguments: Sequence[Any]) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        doubt = self.refusal
        if torch.compiler.is_compiling():
            doubt = doubt or (self.staleness and self.staleness()) or ""
        elif self.assumptions is not None:
            self.assumptions.check(arguments)
        if doubt:
            raise UsageError(
                f"this is a graph alone, which cannot stand for its model: {doubt}; "
                "copy or export the model itself, or fuse it again first"
            )


def _no_check() -> None:
    """For a graph without inputs."""


def guard_of(module: GraphModule) -> Guard:
    guard = getattr(module, GUARD)
    assert isinstance(guard, Guard)
    return guard


def install_guards(module: GraphModule, model: nn.Module | None) -> Guard:
    """`model` is what `module` was captured from, if that is known."""
    setattr(module, GUARD, Guard(module))
    module.training = model is not None and model.training
    classes = {type(child) for child in model.modules()} if model is not None else ()
    is_fixed = model is None or any(map(_reads_training, classes))

    def train(mode: bool = True) -> GraphModule:
        if is_fixed and mode != module.training and mode != getattr(model, "training", None):
            raise UsageError(
                "dropout and batch norm are fixed as they were captured; call "
                f"{'train' if mode else 'eval'}() on the original model first"
            )
        module.training = mode
        return module

    # torch.export replaces both with methods that always raise.
    vars(module).update(train=train, eval=lambda: train(False))
    return guard_of(module)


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
    return map_tensors(lambda x: x.contiguous(), (args, kwargs))


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    """A tensor that stands in several places still does afterwards."""
    tensors = {id(x): x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)}
    mapped = {key: function(tensor) for key, tensor in tensors.items()}
    return pytree.tree_map_only(torch.Tensor, lambda x: mapped[id(x)], tree)


def _reads_training(module_type: type) -> bool:
    """Whether a method of this kind of module mentions `training`."""
    bases = (base for base in module_type.__mro__ if base is not nn.Module)
    methods = (method for base in bases for method in vars(base).values())
    return any(
        "training" in inspect.unwrap(method).__code__.co_names
        for method in methods
        if inspect.isfunction(method) and inspect.isfunction(inspect.unwrap(method))
    )
