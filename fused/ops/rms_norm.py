"""`rms_norm` and `add_rms_norm`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fused.ops.norm import NORM_BACKWARD, Norm, NormOp, Shape, as_shape, sum_gradients

_PARAMETERS = "SymInt[] normalized_shape, Tensor? weight=None, float? eps=None"


class RmsNorm(NormOp):
    schema = f"rms_norm(Tensor x, {_PARAMETERS}) -> Tensor"
    autocasts_like = ("rms_norm",)

    def as_norm(
        self, x: Any, normalized_shape: Any, weight: Any = None, eps: float | None = None
    ) -> Norm:
        return Norm(False, x, None, normalized_shape, weight, None, eps)

    def backward(
        self, wanted: Sequence[bool], grad: Tensor, *saved: Any
    ) -> Sequence[Tensor | None]:
        for_x, _, for_weight, _ = wanted
        x, weight, _, _ = NORM_BACKWARD(grad, None, *saved, (for_x, for_weight, False, False))
        return x, None, weight


class AddRmsNorm(NormOp):
    schema = f"add_rms_norm(Tensor x, Tensor residual, {_PARAMETERS}) -> Tensor"
    autocasts_like = ("rms_norm",)

    def as_norm(
        self,
        x: Any,
        residual: Any,
        normalized_shape: Any,
        weight: Any = None,
        eps: float | None = None,
    ) -> Norm:
        return Norm(False, x, residual, normalized_shape, weight, None, eps)

    def with_gradients(self, *args: Any) -> Any:
        # Keeping the sum for the backward pass holds one tensor, where its terms would be two.
        return ADD_RMS_NORM_WITH_SUM(*args)[0]


class AddRmsNormWithSum(AddRmsNorm):
    schema = f"add_rms_norm_with_sum(Tensor x, Tensor residual, {_PARAMETERS}) -> (Tensor, Tensor)"

    def with_gradients(self, *args: Any) -> Any:
        return self._apply(*args)

    def backward(self, wanted: Sequence[bool], *rest: Any) -> Sequence[Tensor | None]:
        for_x, for_residual, _, for_weight, _ = wanted
        x, weight, _, _ = sum_gradients((for_x or for_residual, for_weight, False, False), *rest)
        return x, x, None, weight


RMS_NORM = RmsNorm()
ADD_RMS_NORM = AddRmsNorm()
ADD_RMS_NORM_WITH_SUM = AddRmsNormWithSum()


def rms_norm(
    x: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`F.rms_norm` in one pass.

    Args:
        x: The input.
        normalized_shape: The trailing dimensions to normalise over.
        weight: The scale after the norm.
        eps: Added to the mean square. The default is torch's.
        out: A tensor for the result, which may be one of the inputs.

    Example:
        >>> x = torch.randn(128, 768)
        >>> y = fused.ops.rms_norm(x, 768, torch.ones(768))
    """
    return RMS_NORM.__call__(x, as_shape(normalized_shape), weight, eps, out=out)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    return_sum: bool = False,
    out: Tensor | tuple[Tensor, Tensor] | None = None,
) -> Any:
    """`F.rms_norm(x + residual, ...)`.

    Args:
        x, residual: The two tensors to add.
        normalized_shape: The trailing dimensions to normalise over.
        weight: The scale after the norm.
        eps: Added to the mean square. The default is torch's.
        return_sum: Also return the sum, as a pre-norm block needs.
        out: A tensor for the result, or with `return_sum` a pair of them.

    Example:
        >>> x, residual = torch.randn(2, 128, 768)
        >>> y = fused.ops.add_rms_norm(x, residual, 768)
    """
    op = ADD_RMS_NORM_WITH_SUM if return_sum else ADD_RMS_NORM
    return op.__call__(x, residual, as_shape(normalized_shape), weight, eps, out=out)
