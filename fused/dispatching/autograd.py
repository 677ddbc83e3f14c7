"""Connects an op's `save` and `backward` to autograd."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fused import torch_compat
from fused.dispatching import gradient_plans

if TYPE_CHECKING:
    from fused.dispatching.op import Differentiable

Saved = tuple[Sequence[Tensor | None], Sequence[Any]]


def function_for(op: "Differentiable") -> Callable[..., Any]:
    """Runs the op and records it: natively if it has seen such a call, else by a Function."""

    def forward(ctx: Any, *args: Any) -> Any:
        result = op.shortcut.call(args, None, True)
        if result is None:
            result = op.below_autograd(args)
        tensors, ctx.constants = op.save(result, *args)
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return result

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad
        if all(grad is None for grad in grads):
            return (None,) * len(wanted)
        found = op.backward(wanted, *grads, *ctx.saved_tensors, *ctx.constants)
        return (*found, *(None,) * (len(wanted) - len(found)))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(gradient_plans.node_name(op), (torch.autograd.Function,), methods)
    torch_compat.bind_backward(function, backward)
    # Function.apply only adds handling for functorch transforms, which take the reference.
    in_python = super(torch.autograd.Function, function).apply

    def apply(*args: Any) -> Any:
        result = op.shortcut.record(args)
        if result is None:
            result = in_python(*args)
            if op.shortcut.call(args, None, False) is True and op.shortcut.can_record():
                gradient_plans.teach(op, args, result)
        return result

    return apply


def gradients_of(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor | None],
    grad: Tensor,
    wanted: Sequence[bool],
) -> tuple[Any, ...]:
    """The wanted gradients of function(*inputs), themselves differentiable; None for the rest."""
    positions = [index for index, flag in enumerate(wanted) if flag]

    def of_wanted(*varied: Tensor) -> Tensor:
        replaced = dict(zip(positions, varied, strict=True))
        return function(*(replaced.get(index, value) for index, value in enumerate(inputs)))

    found = iter(torch.func.vjp(of_wanted, *(inputs[index] for index in positions))[1](grad))
    return tuple(next(found) if flag else None for flag in wanted)
