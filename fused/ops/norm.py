"""What layer norm and RMS norm share: one kernel, its checks and its gradients."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused.dispatching.autograd import Saved, gradients_of
from fused.dispatching.op import BackwardOp, Op
from fused.launch.kernel import Kernel
from fused.launch.layout import Operand, Output, contiguous
from fused.launch.plan import Fields
from fused.ops.broadcasting import result_shape

Shape = int | Sequence[int]


class Norm(NamedTuple):
    """The most general call: see csrc/norm/args.h. Its tensors may be Operands or flags."""

    centered: bool
    x: Any
    residual: Any
    shape: Sequence[int]
    weight: Any
    bias: Any
    eps: float | None
    input_bias: Any = None
    relu: bool = False


def as_shape(normalized_shape: Shape) -> Sequence[int]:
    if isinstance(normalized_shape, (int, torch.SymInt)):
        return (normalized_shape,)
    return normalized_shape


def apply_norm(norm: Norm) -> tuple[Tensor, Tensor]:
    """The reference of the whole family: the result, and the sum that was normalised."""
    total = norm.x if norm.input_bias is None else norm.x + norm.input_bias
    total = torch.relu(total) if norm.relu else total
    total = total if norm.residual is None else total + norm.residual
    if norm.centered:
        assert norm.eps is not None
        return F.layer_norm(total, norm.shape, norm.weight, norm.bias, norm.eps), total
    return F.rms_norm(total, list(norm.shape), norm.weight, norm.eps), total


def _kernel(direction: str, norm: Norm, *gradients: Tensor | None) -> Kernel | None:
    kernel = Kernel.for_tensors(
        "norm", direction, norm.x, norm.residual, norm.input_bias, *gradients
    )
    parameter_types = {p.dtype for p in (norm.weight, norm.bias) if p is not None}
    if kernel is None or parameter_types <= {kernel.dtype}:
        return kernel
    return replace(kernel, float32_parameters=True) if parameter_types == {torch.float32} else None


def _fields(norm: Norm, **matrices: Operand | None) -> Fields:
    width = math.prod(norm.shape)
    fields: dict[str, Operand | float | None] = {
        "rows": norm.x.size // width,
        "width": width,
        "centered": norm.centered,
        "weight": contiguous(norm.weight),
        # As in torch, the default is that of the type computed in, also for half inputs.
        "eps": torch.finfo(torch.float32).eps if norm.eps is None else norm.eps,
    }
    for name, matrix in {"x": norm.x, **matrices}.items():
        if matrix is not None:
            fields[name], fields[f"{name}_stride"] = matrix.as_rows(norm.x.shape, len(norm.shape))
    return fields


def forward_fields(norm: Norm, out: Operand, total: Operand | None = None) -> Fields:
    return {
        **_fields(norm, residual=norm.residual),
        "bias": contiguous(norm.bias),
        "input_bias": contiguous(norm.input_bias),
        "relu": norm.relu,
        "out": out,
        "sum": total,
    }


class NormOp(Op):
    """An op that the norm kernel serves. With two returns, the second is the sum."""

    in_place = True

    def __init__(self) -> None:
        super().__init__()
        self.returns_sum = self.returns == 2

    def as_norm(self, *args: Any, **kwargs: Any) -> Norm:
        raise NotImplementedError

    def reference(self, *args: Any, **kwargs: Any) -> Any:
        results = apply_norm(self.as_norm(*args, **kwargs))
        return results if self.returns_sum else results[0]

    def check(self, *args: Any, **kwargs: Any) -> None:
        norm = self.as_norm(*args)
        shape, x_shape = tuple(norm.shape), tuple(norm.x.shape)
        if not shape or x_shape[-len(shape) :] != shape:
            raise self.error(
                f"normalized_shape must be the last dimensions of x, "
                f"but is {shape} and x has shape {x_shape}"
            )
        for name in ("weight", "bias", "input_bias"):
            vector = getattr(norm, name)
            if vector is not None and tuple(vector.shape) != shape:
                raise self.error(
                    f"{name} has shape {tuple(vector.shape)}, but normalized_shape is {shape}"
                )
        if norm.residual is not None and result_shape(x_shape, norm.residual.shape) != x_shape:
            raise self.error(
                f"residual must have x's shape {x_shape} or broadcast to it, "
                f"but has shape {tuple(norm.residual.shape)}"
            )

    def kernel(self, *args: Any, **kwargs: Any) -> Kernel | None:
        return _kernel("forward", self.as_norm(*args))

    def outputs(self, x: Tensor, *_: Any) -> Sequence[Output]:
        return [Output(x.shape, x.dtype)] * self.returns

    def fields(self, out: Operand, *rest: Any) -> Fields:
        total, *args = rest if self.returns_sum else (None, *rest)
        return forward_fields(self.as_norm(*args), out, total)

    def save(self, result: Any, *args: Any) -> Saved:
        norm = self.as_norm(*args)
        normalised = result[1] if self.returns_sum else norm.x
        return (normalised, norm.weight, norm.bias), (norm.shape, norm.eps, norm.centered)


class NormBackward(BackwardOp):
    """The gradients of x, weight, bias, and of a bias that was added to x."""

    schema = (
        "norm_backward(Tensor grad, Tensor? grad_sum, Tensor x, Tensor? weight, Tensor? bias, "
        "SymInt[] normalized_shape, float? eps, bool centered, bool[4] wanted) "
        "-> (Tensor, Tensor, Tensor, Tensor)"
    )

    @staticmethod
    def _norm(
        x: Any, weight: Any, bias: Any, shape: Any, eps: Any, centered: bool, *_: Any
    ) -> Norm:
        return Norm(centered, x, None, shape, weight, bias, eps)

    def reference(self, grad: Tensor, grad_sum: Tensor | None, *rest: Any) -> tuple[Any, ...]:
        x, weight, bias, shape, eps, centered, wanted = rest
        for_x, for_weight, for_bias, for_input_bias = wanted

        def forward(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
            return apply_norm(self._norm(x, weight, bias, shape, eps, centered))[0]

        flags = (True, for_weight, for_bias)
        grad_x, *parameters = gradients_of(forward, (x, weight, bias), grad, flags)
        grad_x = grad_x if grad_sum is None else grad_x + grad_sum
        grad_input_bias = grad_x.sum_to_size(shape).clone() if for_input_bias else None
        return grad_x if for_x else None, *parameters, grad_input_bias

    def kernel(self, grad: Tensor, grad_sum: Tensor | None, *rest: Any) -> Kernel | None:
        return _kernel("backward", self._norm(*rest), grad, grad_sum)

    def outputs(self, grad: Tensor, grad_sum: Tensor | None, *rest: Any) -> Sequence[Output | None]:
        *operands, wanted = rest
        norm = self._norm(*operands)
        shapes = (norm.x.shape, norm.shape, norm.shape, norm.shape)
        typed_like = (norm.x, norm.weight, norm.bias, norm.x)
        return [
            Output(shape, like.dtype) if flag else None
            for shape, like, flag in zip(shapes, typed_like, wanted, strict=True)
        ]

    def fields(self, *args: Any) -> Fields:
        names = ("grad_x", "grad_weight", "grad_bias", "grad_input_bias")
        grad, grad_sum, *rest = args[len(names) :]
        read = _fields(self._norm(*rest), grad=grad, grad_sum=grad_sum)
        return {**read, **dict(zip(names, args, strict=False))}


NORM_BACKWARD = NormBackward()


def sum_gradients(
    wanted: Sequence[bool], grad: Tensor | None, grad_sum: Tensor | None, total: Tensor, *rest: Any
) -> tuple[Any, ...]:
    """NORM_BACKWARD for an op that also returned its sum, and whose result may have gone unused."""
    if grad is None:
        *_, for_input_bias = wanted
        return grad_sum, None, None, grad_sum if for_input_bias else None
    return NORM_BACKWARD(grad, grad_sum, total, *rest, wanted)
