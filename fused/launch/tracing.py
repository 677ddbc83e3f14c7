"""Questions about what torch is doing around a call."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fused import torch_compat


def tensors_in(args: Iterable[Any]) -> list[Tensor]:
    return [arg for arg in args if isinstance(arg, Tensor)]


def needs_gradients(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def is_empty(tensor: Tensor) -> bool:
    """Known to be empty: a symbolic size is not asked, which would specialise a trace."""
    size = tensor.numel()
    return isinstance(size, int) and size == 0


def needs_plain_torch(tensors: Sequence[Tensor]) -> bool:
    """Whether a transform or a kind of tensor is involved that has rules only for torch's ops."""
    if torch_compat.are_transforms_active():
        return True
    return any(
        tensor.layout != torch.strided
        or tensor.is_nested
        or _is_foreign_subclass(type(tensor))
        or torch_compat.is_batched_gradient(tensor)
        or has_tangent(tensor)
        for tensor in tensors
    )


def has_tangent(tensor: Tensor) -> bool:
    return torch_compat.may_have_tangents() and forward_ad.unpack_dual(tensor).tangent is not None


def _is_foreign_subclass(kind: type[Tensor]) -> bool:
    """One with its own dispatch, such as DTensor, other than those that torch traces with."""
    dispatches = kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    return dispatches and not kind.__module__.startswith("torch._subclasses")


def is_unobserved(tensor: Tensor) -> bool:
    """Whether this is an ordinary tensor and nothing is recording the ops that run on it."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and not torch_compat.dispatch_modes()
        and not torch.jit.is_tracing()
        and not torch_compat.are_transforms_active()
    )


def is_eager(tensors: Sequence[Tensor]) -> bool:
    """Whether a kernel may be given these tensors' memory without going through torch."""
    if torch.compiler.is_compiling() or needs_plain_torch(tensors):
        return False
    return all(is_unobserved(tensor) and not tensor.is_neg() for tensor in tensors)
