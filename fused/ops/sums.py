"""`sum` and `sum_squares`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused.dispatching.autograd import Saved
from fused.dispatching.op import BackwardOp, Op
from fused.launch.kernel import Kernel
from fused.launch.layout import Operand, Output, around_axes, dense_strides
from fused.launch.plan import Fields

Dims = Sequence[int] | None
_ARGUMENTS = "(Tensor x, int[]? dim=None, bool keepdim=False, bool average=False) -> Tensor"


def _axes(rank: int, dim: Dims) -> list[int]:
    return sorted(axis % rank for axis in dim) if dim and rank else list(range(rank))


def _kept_shape(shape: Sequence[int], dim: Dims) -> list[int]:
    axes = _axes(len(shape), dim)
    return [1 if axis in axes else size for axis, size in enumerate(shape)]


def _count(shape: Sequence[int], dim: Dims) -> int:
    return math.prod(shape[axis] for axis in _axes(len(shape), dim))


def _fields(x: Operand, dim: Dims, average: bool) -> Fields:
    axes = _axes(len(x.shape), dim)
    first, stop = (axes[0], axes[-1] + 1) if axes else (0, 0)
    return {**around_axes(x, first, stop), "factor": 1 / _count(x.shape, dim) if average else 1}


class Sum(Op):
    schema = f"sum{_ARGUMENTS}"
    autocasts_like = ("sum",)

    def reference(
        self, x: Tensor, dim: Dims = None, keepdim: bool = False, average: bool = False
    ) -> Tensor:
        return (torch.mean if average else torch.sum)(x, list(dim) if dim else None, keepdim)

    def is_widened(self, x: Tensor, dim: Dims, keepdim: bool, average: bool) -> bool:
        return not average  # Autocast leaves torch.mean alone.

    def check(self, x: Tensor, dim: Dims, keepdim: bool, average: bool) -> None:
        for axis in dim or ():
            self.check_dim(x, axis)
        if dim and len({axis % max(x.dim(), 1) for axis in dim}) < len(dim):
            raise self.error(f"dim must name each dimension once, but is {tuple(dim)}")

    def kernel(self, x: Tensor, dim: Dims, keepdim: bool, average: bool) -> Kernel | None:
        axes = _axes(x.dim(), dim)
        adjacent = not axes or axes[-1] - axes[0] == len(axes) - 1
        return Kernel.for_tensors("sum", "forward", x) if adjacent else None

    def outputs(self, x: Tensor, dim: Dims, keepdim: bool, average: bool) -> Sequence[Output]:
        axes = _axes(x.dim(), dim)
        dropped = [size for axis, size in enumerate(x.shape) if axis not in axes]
        return [Output(_kept_shape(x.shape, dim) if keepdim else dropped, x.dtype)]

    def fields(self, out: Operand, x: Operand, dim: Dims, keepdim: bool, average: bool) -> Fields:
        if not dim and _is_dense(x):
            # Any order will do for the whole of a permuted tensor.
            x = Operand(x.slot, x.shape, dense_strides(x.shape), x.dtype)
        return {"out": out, **_fields(x, dim, average)}

    def save(self, result: Tensor, x: Tensor, dim: Dims, keepdim: bool, average: bool) -> Saved:
        return (), (x.shape, dim, average)

    def backward(self, wanted: Sequence[bool], grad: Tensor, *saved: Any) -> Sequence[Tensor]:
        shape, dim, average = saved
        grad = _MEAN_BACKWARD(grad, _count(shape, dim)) if average else grad
        return ((grad.reshape(_kept_shape(shape, dim)) if dim else grad).expand(shape),)


class MeanBackward(BackwardOp):
    """Each term's share of the gradient, which the sum's kernel gives as sums of one term."""

    schema = "mean_backward(Tensor grad, SymInt count) -> Tensor"

    def reference(self, grad: Tensor, count: int) -> Tensor:
        return grad / count

    def kernel(self, grad: Tensor, count: int) -> Kernel | None:
        return Kernel.for_tensors("sum", "forward", grad)

    def outputs(self, grad: Tensor, count: int) -> Sequence[Output]:
        return [Output(grad.shape, grad.dtype)]

    def fields(self, out: Operand, grad: Operand, count: int) -> Fields:
        return {"out": out, **around_axes(grad, 0, 0), "factor": 1 / count}


def _is_dense(x: Operand) -> bool:
    order = sorted(range(len(x.shape)), key=lambda axis: -x.strides[axis])
    return x.laid_out_as(x.shape, dense_strides(x.shape, order)) is x


class SumSquares(Sum):
    schema = f"sum_squares{_ARGUMENTS}"

    def reference(
        self, x: Tensor, dim: Dims = None, keepdim: bool = False, average: bool = False
    ) -> Tensor:
        return super().reference(x * x, dim, keepdim, average)

    def fields(self, out: Operand, x: Operand, dim: Dims, keepdim: bool, average: bool) -> Fields:
        return {**super().fields(out, x, dim, keepdim, average), "squares": True}

    def save(self, result: Tensor, x: Tensor, dim: Dims, keepdim: bool, average: bool) -> Saved:
        return (x,), (dim, average)

    def backward(self, wanted: Sequence[bool], grad: Tensor, *saved: Any) -> Sequence[Tensor]:
        return (_SQUARES_BACKWARD(grad, *saved),)


class SumSquaresBackward(BackwardOp):
    schema = "sum_squares_backward(Tensor grad, Tensor x, int[]? dim, bool average) -> Tensor"

    def reference(self, grad: Tensor, x: Tensor, dim: Dims, average: bool) -> Tensor:
        gradient = 2 * grad.reshape(_kept_shape(x.shape, dim)) * x
        return gradient / _count(x.shape, dim) if average else gradient

    def kernel(self, grad: Tensor, x: Tensor, dim: Dims, average: bool) -> Kernel | None:
        return Kernel.for_tensors("sum", "backward", grad, x)

    def outputs(self, grad: Tensor, x: Tensor, dim: Dims, average: bool) -> Sequence[Output]:
        return [Output(x.shape, x.dtype)]

    def fields(self, out: Operand, grad: Operand, x: Operand, dim: Dims, average: bool) -> Fields:
        return {"grad_x": out, "grad": grad.contiguous(), **_fields(x, dim, average)}


SUM = Sum()
SUM_SQUARES = SumSquares()
_MEAN_BACKWARD = MeanBackward()
_SQUARES_BACKWARD = SumSquaresBackward()


def sum(
    x: Tensor,
    dim: int | Dims = None,
    keepdim: bool = False,
    *,
    average: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`torch.sum`, or with `average` `torch.mean`.

    Args:
        x: The input.
        dim: The dimensions to reduce, by default all of them.
        keepdim: Keep them, with a size of 1.
        average: Divide by the number of elements.
        out: A tensor for the result.

    Example:
        >>> x = torch.randn(128, 768)
        >>> means = fused.ops.sum(x, -1, average=True)
    """
    return SUM.__call__(x, (dim,) if isinstance(dim, int) else dim, keepdim, average, out=out)


def sum_squares(
    x: Tensor,
    dim: int | Dims = None,
    keepdim: bool = False,
    *,
    average: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`torch.sum(x * x)`, or with `average` the mean, without the tensor of squares.

    Args:
        x: The input.
        dim: The dimensions to reduce, by default all of them.
        keepdim: Keep them, with a size of 1.
        average: Divide by the number of elements.
        out: A tensor for the result.

    Example:
        >>> x = torch.randn(128, 768)
        >>> squared_norms = fused.ops.sum_squares(x, -1)
    """
    return SUM_SQUARES.__call__(
        x, (dim,) if isinstance(dim, int) else dim, keepdim, average, out=out
    )
