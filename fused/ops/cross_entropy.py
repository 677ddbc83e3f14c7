"""`cross_entropy`: softmax and its loss."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused.dispatching.autograd import Saved, gradients_of
from fused.dispatching.op import BackwardOp, Op
from fused.launch.errors import ArgumentError
from fused.launch.kernel import Kernel
from fused.launch.layout import Operand, Output, contiguous, dense_strides
from fused.launch.plan import Fields

# In the order of LossReduction in csrc/cross_entropy/args.h.
REDUCTIONS = ("none", "mean", "sum")


class LabelError(ArgumentError, IndexError):
    """Also an IndexError, as from torch."""


def _kernel(direction: str, x: Tensor, target: Tensor, *others: Tensor | None) -> Kernel | None:
    probabilities = None if target.dtype == torch.int64 else target
    return Kernel.for_tensors("cross_entropy", direction, x, probabilities, *others)


def _classes_last(rank: int) -> list[int]:
    """The order of axes in which the kernel wants (batch, classes, positions...)."""
    return [0, *range(2, rank), 1] if rank > 1 else [0]


def _fields(x: Operand, target: Operand, weight: Operand | None, *options: Any) -> Fields:
    ignore_index, reduction, smoothing = options
    classes = x.shape[min(1, len(x.shape) - 1)]
    as_rows = dense_strides(x.shape, _classes_last(len(x.shape)))
    x, stride = (
        x.as_rows(x.shape, 1) if len(x.shape) <= 2 else (x.laid_out_as(x.shape, as_rows), classes)
    )
    has_labels = target.dtype == torch.int64
    return {
        "x": x,
        "x_stride": stride,
        "rows": x.size // classes,
        "classes": classes,
        "labels": target.contiguous() if has_labels else None,
        "probabilities": None if has_labels else target.laid_out_as(x.shape, as_rows),
        "weight": contiguous(weight),
        "ignore_index": ignore_index,
        "reduction": REDUCTIONS.index(reduction),
        "smoothing": smoothing,
    }


class CrossEntropy(Op):
    schema = (
        "cross_entropy(Tensor input, Tensor target, Tensor? weight=None, int ignore_index=-100, "
        'str reduction="mean", float label_smoothing=0.0) -> Tensor'
    )
    autocasts_like = ("cross_entropy_loss", "nll_loss")

    def reference(
        self,
        input: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor:
        return F.cross_entropy(
            input,
            target,
            weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
        )

    def check(self, x: Tensor, target: Tensor, weight: Tensor | None, *options: Any) -> None:
        ignore_index, reduction, smoothing = options
        if reduction not in REDUCTIONS:
            raise self.error(f"reduction must be one of {REDUCTIONS}, but is {reduction!r}")
        if not 0 <= smoothing <= 1:
            raise self.error(f"label_smoothing must lie in [0, 1], but is {smoothing}")
        if x.dim() == 0:
            raise self.error("input must have a dimension of classes, but has shape ()")
        soft = target.is_floating_point()
        expected = tuple(x.shape) if soft else _loss_shape(x)
        if tuple(target.shape) != expected:
            raise self.error(
                f"target holds {'probabilities' if soft else 'labels'}, so for input of shape "
                f"{tuple(x.shape)} it must have shape {expected}, but has {tuple(target.shape)}"
            )
        if soft and ignore_index >= 0:
            raise self.error(f"ignore_index is {ignore_index}, but probabilities have no labels")
        if weight is not None and weight.shape != (_classes(x),):
            raise self.error(
                f"weight has shape {tuple(weight.shape)}, but input has {_classes(x)} classes"
            )

    def kernel(self, x: Tensor, target: Tensor, weight: Tensor | None, *_: Any) -> Kernel | None:
        return _kernel("forward", x, target, weight)

    def outputs(self, x: Tensor, *options: Any) -> Sequence[Output]:
        *_, reduction, _ = options
        return [Output(_loss_shape(x) if reduction == "none" else (), x.dtype)]

    def fields(self, out: Operand, *args: Any) -> Fields:
        return {"out": out, **_fields(*args)}

    def explain(self, x: Tensor, target: Tensor, weight: Any, ignore_index: int, *_: Any) -> None:
        wrong = target[((target < 0) | (target >= _classes(x))) & (target != ignore_index)]
        if len(wrong):
            raise LabelError(
                f"cross_entropy: labels must lie in [0, {_classes(x) - 1}] or be ignore_index "
                f"({ignore_index}), but one is {int(wrong[0])}"
            )

    def with_gradients(self, x: Tensor, target: Tensor, weight: Tensor | None, *rest: Any) -> Any:
        # The backward kernel gives the gradient of the logits alone.
        learned = target.requires_grad or (weight is not None and weight.requires_grad)
        return (self.reference if learned else self._apply)(x, target, weight, *rest)

    def save(self, result: Tensor, *args: Any) -> Saved:
        return args[:3], args[3:]

    def backward(self, wanted: Sequence[bool], grad: Tensor, *saved: Any) -> Sequence[Tensor]:
        return (_BACKWARD(grad, *saved),)


def _classes(x: Tensor) -> int:
    return x.shape[min(1, x.dim() - 1)]


def _loss_shape(x: Tensor) -> tuple[int, ...]:
    return (x.shape[0], *x.shape[2:]) if x.dim() > 1 else ()


class CrossEntropyBackward(BackwardOp):
    schema = (
        "cross_entropy_backward(Tensor grad, Tensor input, Tensor target, Tensor? weight, "
        "int ignore_index, str reduction, float label_smoothing) -> Tensor"
    )

    def reference(self, grad: Tensor, x: Tensor, *rest: Any) -> Any:
        return gradients_of(lambda x: CROSS_ENTROPY.reference(x, *rest), (x,), grad, (True,))[0]

    def kernel(
        self, grad: Tensor, x: Tensor, target: Tensor, weight: Any, *_: Any
    ) -> Kernel | None:
        return _kernel("backward", x, target, weight, grad)

    def outputs(self, grad: Tensor, x: Tensor, *_: Any) -> Sequence[Output]:
        return [Output(x.shape, x.dtype, _classes_last(x.dim()))]

    def fields(self, out: Operand, grad: Operand, *args: Any) -> Fields:
        return {"grad_x": out, "grad": grad.contiguous(), **_fields(*args)}


CROSS_ENTROPY = CrossEntropy()
_BACKWARD = CrossEntropyBackward()


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    out: Tensor | None = None,
) -> Tensor:
    """`F.cross_entropy`, for labels or probabilities, without the tensor of log-probabilities.

    Args:
        input: The logits.
        target: Class labels, or probabilities in the shape of `input`.
        weight: A factor for each class.
        ignore_index: A label that does not count.
        reduction: "mean", "sum" or "none".
        label_smoothing: The share of the target that is spread over all classes.
        out: A tensor for the result.

    Example:
        >>> loss = fused.ops.cross_entropy(torch.randn(8, 1000), torch.randint(1000, (8,)))
    """
    return CROSS_ENTROPY.__call__(
        input, target, weight, ignore_index, reduction, label_smoothing, out=out
    )
