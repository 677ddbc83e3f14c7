"""`softmax`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fused.dispatching.autograd import Saved
from fused.dispatching.op import BackwardOp, Op
from fused.launch.kernel import Kernel
from fused.launch.layout import Operand, Output, around_axes
from fused.launch.plan import Fields


def _along(x: Operand, dim: int) -> Fields:
    axis = dim % max(len(x.shape), 1)
    return around_axes(x, axis, axis + 1)


class Softmax(Op):
    schema = "softmax(Tensor x, int dim=-1) -> Tensor"
    in_place = True
    autocasts_like = ("softmax.int",)

    def reference(self, x: Tensor, dim: int = -1) -> Tensor:
        return torch.softmax(x, dim)

    def check(self, x: Tensor, dim: int) -> None:
        self.check_dim(x, dim)

    def kernel(self, x: Tensor, dim: int) -> Kernel | None:
        return Kernel.for_tensors("softmax", "forward", x)

    def outputs(self, x: Tensor, dim: int) -> Sequence[Output]:
        return [Output(x.shape, x.dtype)]

    def fields(self, out: Operand, x: Operand, dim: int) -> Fields:
        return {"out": out, **_along(x, dim)}

    def save(self, result: Tensor, x: Tensor, dim: int) -> Saved:
        return (result,), (dim,)

    def backward(
        self, wanted: Sequence[bool], grad: Tensor, result: Tensor, dim: int
    ) -> Sequence[Tensor]:
        return (_BACKWARD(grad, result, dim),)


class SoftmaxBackward(BackwardOp):
    schema = "softmax_backward(Tensor grad, Tensor result, int dim) -> Tensor"

    def reference(self, grad: Tensor, result: Tensor, dim: int) -> Tensor:
        return result * (grad - (grad * result).sum(dim, keepdim=True))

    def kernel(self, grad: Tensor, result: Tensor, dim: int) -> Kernel | None:
        return Kernel.for_tensors("softmax", "backward", grad, result)

    def outputs(self, grad: Tensor, result: Tensor, dim: int) -> Sequence[Output]:
        return [Output(result.shape, result.dtype)]

    def fields(self, out: Operand, grad: Operand, result: Operand, dim: int) -> Fields:
        rows = _along(grad, dim)
        return {
            "out": out,
            "grad": rows["x"],
            "grad_stride": rows["x_stride"],
            **_along(result, dim),
        }


SOFTMAX = Softmax()
_BACKWARD = SoftmaxBackward()


def softmax(x: Tensor, dim: int = -1, *, out: Tensor | None = None) -> Tensor:
    """`torch.softmax`.

    Args:
        x: The input.
        dim: The dimension along which the result sums to 1.
        out: A tensor for the result, which may be one of the inputs.

    Example:
        >>> x = torch.randn(128, 768)
        >>> x = fused.ops.softmax(x, out=x)
    """
    return SOFTMAX.__call__(x, dim, out=out)
