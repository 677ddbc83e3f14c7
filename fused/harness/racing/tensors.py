"""The parts of a race that need torch: dtypes, the backward pass, and the bytes that are moved."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from fused.errors import UsageError
from fused.harness.racing.definition import Contender
from fused.harness.racing.results import Labelled


def tensors_in(value: object) -> list[torch.Tensor]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, torch.Tensor) else []


def _map_floating(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_map_floating(each, change) for each in value)
    if type(value) is dict:
        return {key: _map_floating(each, change) for key, each in value.items()}
    return change(value) if isinstance(value, torch.Tensor) and value.is_floating_point() else value


def in_dtype(value: Any, dtype: torch.dtype) -> Any:
    """Arguments or a contender. A module is copied, so the user's own is left as it was."""
    if isinstance(value, torch.nn.Module):
        floating = [t for t in (*value.parameters(), *value.buffers()) if t.is_floating_point()]
        return value if all(t.dtype == dtype for t in floating) else copy.deepcopy(value).to(dtype)
    return _map_floating(value, lambda tensor: tensor.to(dtype))


def with_backward(name: str, function: Contender, arguments: Sequence[Any]) -> Callable[[], Any]:
    """The forward pass, then the gradient of every floating input and a module's parameters."""
    arguments = _map_floating(tuple(arguments), lambda tensor: tensor.detach().requires_grad_())
    inputs = [tensor for tensor in tensors_in(arguments) if tensor.requires_grad]
    own = function.parameters() if isinstance(function, torch.nn.Module) else ()
    leaves = [*inputs, *(parameter for parameter in own if parameter.requires_grad)]
    if not leaves:
        raise UsageError("race: backward needs `inputs` to give the contenders a floating tensor")

    def differentiable(result: object) -> list[torch.Tensor]:
        return [tensor for tensor in tensors_in(result) if tensor.requires_grad]

    if not (outputs := differentiable(function(*arguments))):
        raise UsageError(f"{name} has no backward pass; give it one with torch.autograd.Function")
    # Values that every dtype holds exactly, and not all ones, which would hide an ignored one.
    generator = torch.Generator().manual_seed(0)
    upstream = [
        (torch.randint(-64, 65, each.shape, generator=generator, device="cpu") / 32).to(each)
        if each.numel() > 1
        else torch.full_like(each, 1.5)
        for each in outputs
    ]

    def forward_and_backward() -> tuple[Any, ...]:
        result = function(*arguments)
        return result, torch.autograd.grad(
            differentiable(result), leaves, upstream, allow_unused=True
        )

    return forward_and_backward


def labelled_gradients(returned: Any, arguments: Sequence[Any], parameters: list[str]) -> Labelled:
    """What a call of `with_backward` returned. `parameters` names those that can be compared."""
    result, gradients = returned
    labels = [
        f"gradient of argument {number}" + (f", tensor {i + 1}" if i else "")
        for number, argument in enumerate(arguments, 1)
        for i, tensor in enumerate(tensors_in(argument))
        if tensor.is_floating_point()
    ]
    labels += [f"gradient of {name}" for name in parameters]
    return Labelled({"result": result, **dict(zip(labels, gradients, strict=False))})


def shared_parameters(contenders: Sequence[Contender]) -> list[str]:
    """The names of their parameters, if all are modules that have the same ones."""
    names = [
        [name for name, parameter in each.named_parameters() if parameter.requires_grad]
        if isinstance(each, torch.nn.Module)
        else []
        for each in contenders
    ]
    return names[0] if all(each == names[0] for each in names) else []


def bytes_moved(arguments: Sequence[Any], result: object, backward: bool) -> int:
    """The least that the work needs: each input read once, and each output written once."""
    read, written = (sum(t.nbytes for t in tensors_in(each)) for each in (arguments, result))
    # The backward pass reads the inputs and a gradient, and writes a gradient for each input.
    return 3 * read + 2 * written if backward else read + written


@contextmanager
def restoring(arguments: Sequence[Any]) -> Iterator[list[torch.Tensor]]:
    """Puts back the inputs that were written to, and afterwards lists them."""
    dense = [t for t in tensors_in(arguments) if t.layout == torch.strided]
    saved = [(t, t.detach().clone()) for t in dense if not (t.is_nested or t.is_meta)]
    changed: list[torch.Tensor] = []
    yield changed
    for tensor, before in saved:
        if tensor.shape == before.shape and not torch.equal(_bytes(tensor), _bytes(before)):
            changed.append(tensor)
            tensor.detach().copy_(before)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """So that a NaN equals itself."""
    plain = tensor.int_repr() if tensor.is_quantized else tensor.detach().resolve_conj()
    return plain.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
