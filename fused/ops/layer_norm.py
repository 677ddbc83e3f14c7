"""`layer_norm` and `add_layer_norm`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused.ops.elementwise import ELEMENTWISE
from fused.ops.norm import NORM_BACKWARD, Norm, NormOp, Shape, as_shape, sum_gradients

_PARAMETERS = "SymInt[] normalized_shape, Tensor? weight=None, Tensor? bias=None, float eps=1e-05"
_ADD = f"(Tensor x, Tensor residual, {_PARAMETERS}, Tensor? input_bias=None, bool relu=False)"


class LayerNorm(NormOp):
    schema = f"layer_norm(Tensor x, {_PARAMETERS}) -> Tensor"
    autocasts_like = ("layer_norm",)

    def as_norm(
        self, x: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Norm:
        return Norm(True, x, None, normalized_shape, weight, bias, eps)

    def backward(
        self, wanted: Sequence[bool], grad: Tensor, *saved: Any
    ) -> Sequence[Tensor | None]:
        for_x, _, for_weight, for_bias, _ = wanted
        x, weight, bias, _ = NORM_BACKWARD(grad, None, *saved, (for_x, for_weight, for_bias, False))
        return x, None, weight, bias


class AddLayerNorm(NormOp):
    schema = f"add_layer_norm{_ADD} -> Tensor"
    autocasts_like = ("layer_norm",)

    def as_norm(
        self,
        x: Any,
        residual: Any,
        normalized_shape: Any,
        weight: Any = None,
        bias: Any = None,
        eps: float = 1e-5,
        input_bias: Any = None,
        relu: bool = False,
    ) -> Norm:
        return Norm(True, x, residual, normalized_shape, weight, bias, eps, input_bias, relu)

    def with_gradients(self, *args: Any) -> Any:
        # Keeping the sum for the backward pass holds one tensor, where its terms would be two.
        return ADD_LAYER_NORM_WITH_SUM(*args)[0]


class AddLayerNormWithSum(AddLayerNorm):
    schema = f"add_layer_norm_with_sum{_ADD} -> (Tensor, Tensor)"

    def with_gradients(self, *args: Any) -> Any:
        x, *middle, input_bias, relu = args
        if not relu:
            return self._apply(*args)
        # The sum does not tell where relu cut off, so relu records its own gradient.
        x = torch.relu(x) if input_bias is None else ELEMENTWISE(x, input_bias, "add", "relu", 1.0)
        return self(x, *middle, None, False)

    def backward(self, wanted: Sequence[bool], *rest: Any) -> Sequence[Tensor | None]:
        for_x, for_residual, _, for_weight, for_bias, _, for_input_bias, _ = wanted
        flags = (for_x or for_residual, for_weight, for_bias, for_input_bias)
        x, weight, bias, input_bias = sum_gradients(flags, *rest)
        return x, x, None, weight, bias, None, input_bias


LAYER_NORM = LayerNorm()
ADD_LAYER_NORM = AddLayerNorm()
ADD_LAYER_NORM_WITH_SUM = AddLayerNormWithSum()


def layer_norm(
    x: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`F.layer_norm`, without the mean and rstd that torch allocates and stores.

    Args:
        x: The input.
        normalized_shape: The trailing dimensions to normalise over.
        weight, bias: The scale and shift after the norm.
        eps: Added to the variance.
        out: A tensor for the result, which may be one of the inputs.

    Example:
        >>> x = torch.randn(128, 768)
        >>> y = fused.ops.layer_norm(x, 768)
    """
    return LAYER_NORM.__call__(x, as_shape(normalized_shape), weight, bias, eps, out=out)


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    input_bias: Tensor | None = None,
    return_sum: bool = False,
    out: Tensor | tuple[Tensor, Tensor] | None = None,
) -> Any:
    """`F.layer_norm(x + input_bias + residual, ...)`.

    Args:
        x, residual: The two tensors to add.
        normalized_shape: The trailing dimensions to normalise over.
        weight, bias: The scale and shift after the norm.
        eps: Added to the variance.
        input_bias: A bias that is added too, such as that of the layer which made `x`.
        return_sum: Also return the sum, as a pre-norm block needs.
        out: A tensor for the result, or with `return_sum` a pair of them.

    Example:
        >>> x, residual = torch.randn(2, 128, 768)
        >>> normalised, total = fused.ops.add_layer_norm(x, residual, 768, return_sum=True)
    """
    op = ADD_LAYER_NORM_WITH_SUM if return_sum else ADD_LAYER_NORM
    return op.__call__(
        x, residual, as_shape(normalized_shape), weight, bias, eps, input_bias, False, out=out
    )
