"""`sparse_linear`: a linear layer whose weight is in CSR."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused import torch_compat
from fused.dispatching.autograd import Saved, gradients_of
from fused.dispatching.op import BackwardOp, Op
from fused.launch.kernel import Kernel
from fused.launch.layout import Operand, Output, contiguous
from fused.launch.plan import Fields
from fused.ops.elementwise import UNARY, elementwise
from fused.ops.sparse import csr
from fused.ops.sums import sum as fused_sum

# In the order of UnaryKind in csrc/activations.h, with none in the place of scale.
ACTIVATIONS = ("none", *list(UNARY)[1:])
# The reference forms a product for each row and entry, so it takes the rows in batches.
_PRODUCTS_AT_ONCE = 1 << 24


def _fields(x: Operand, offsets: Operand, columns: Operand, values: Operand) -> Fields:
    rows, stride = x.as_rows(x.shape, 1)
    return {
        **csr.fields(offsets, columns, values),
        "x": rows,
        "x_stride": stride,
        "rows": x.size // x.shape[-1],
        "inputs": x.shape[-1],
        "outputs": offsets.size - 1,
    }


def _product(x: Tensor, offsets: Tensor, columns: Tensor, values: Tensor) -> Tensor:
    """Only stored entries multiply, so a NaN in x reaches just the outputs that use it."""
    outputs, entries = offsets.shape[0] - 1, values.shape[0]
    targets = csr.row_of_each_entry(offsets, entries)

    def of_rows(rows: Tensor) -> Tensor:
        products = rows.index_select(-1, columns) * values
        sums = products.new_zeros((*rows.shape[:-1], outputs))
        return sums.scatter_add(-1, targets.expand(products.shape), products)

    count = x.shape[:-1].numel() * entries if type(x) is Tensor else 0
    if torch.compiler.is_compiling() or count <= _PRODUCTS_AT_ONCE:
        return of_rows(x)
    batches = x.reshape(-1, x.shape[-1]).split(max(_PRODUCTS_AT_ONCE // entries, 1))
    return torch.cat([of_rows(rows) for rows in batches]).view(*x.shape[:-1], outputs)


class SparseLinearOp(Op):
    schema = (
        "sparse_linear(Tensor x, Tensor crow_indices, Tensor col_indices, Tensor values, "
        'Tensor? bias=None, str activation="none") -> Tensor'
    )

    def reference(
        self,
        x: Tensor,
        crow_indices: Tensor,
        col_indices: Tensor,
        values: Tensor,
        bias: Tensor | None = None,
        activation: str = "none",
    ) -> Tensor:
        self.explain(x, crow_indices, col_indices)
        dtype, wide = csr.dtypes_for(x, values, bias)
        result = _product(x.to(wide), crow_indices, col_indices, values.to(wide))
        result = result if bias is None else result + bias.to(wide)
        return (result if activation == "none" else UNARY[activation](result, 1.0)).to(dtype)

    def check(
        self,
        x: Tensor,
        offsets: Tensor,
        columns: Tensor,
        values: Tensor,
        bias: Tensor | None,
        activation: str,
    ) -> None:
        csr.check_shapes(self, offsets, columns, values)
        self.check_activation(activation)
        if x.dim() == 0 or x.shape[-1] > csr.MAX_SIZE:
            raise self.error(
                f"x must have a last dimension of at most {csr.MAX_SIZE} features, "
                f"but has shape {tuple(x.shape)}"
            )
        if bias is not None and bias.shape != (offsets.shape[0] - 1,):
            raise self.error(
                f"bias has shape {tuple(bias.shape)}, but weight has {offsets.shape[0] - 1} rows"
            )

    def check_activation(self, activation: str) -> None:
        if activation not in ACTIVATIONS:
            raise self.error(
                f"activation must be None or one of {ACTIVATIONS[1:]}, but is {activation!r}"
            )

    def explain(self, x: Tensor, offsets: Tensor, columns: Tensor, *_: Any) -> None:
        csr.check_structure(self, offsets, columns, x.shape[-1])

    def kernel(
        self,
        x: Tensor,
        offsets: Tensor,
        columns: Tensor,
        values: Tensor,
        bias: Tensor | None,
        _: str,
    ) -> Kernel | None:
        return Kernel.for_tensors("sparse_linear", "forward", x, values, bias)

    def outputs(self, x: Tensor, offsets: Tensor, *_: Any) -> Sequence[Output]:
        return [Output((*x.shape[:-1], offsets.shape[0] - 1), x.dtype)]

    def fields(self, out: Operand, *args: Any) -> Fields:
        *operands, bias, activation = args
        return {
            **_fields(*operands),
            "out": out,
            "bias": contiguous(bias),
            "activation": ACTIVATIONS.index(activation),
        }

    def with_gradients(self, *args: Any) -> Any:
        # The activation's gradient needs its input, so in training it is a pass of its own.
        *linear, activation = args
        result = super().with_gradients(*linear, "none")
        if activation == "none":
            return result
        return elementwise(result, result.new_ones(()), ("mul", activation))

    def save(self, result: Tensor, *args: Any) -> Saved:
        return args[:4], ()

    def backward(self, wanted: Sequence[bool], grad: Tensor, *saved: Tensor) -> Sequence[Any]:
        grad_x = grad_values = grad_bias = None
        for_x, _, _, for_values, for_bias, _ = wanted
        if for_x or for_values:
            grad_x, grad_values = _BACKWARD(grad, *saved, (for_x, for_values))
        if for_bias:
            grad_bias = fused_sum(grad.reshape(-1, grad.shape[-1]), 0)
        return grad_x, None, None, grad_values, grad_bias


class SparseLinearBackward(BackwardOp):
    schema = (
        "sparse_linear_backward(Tensor grad, Tensor x, Tensor crow_indices, Tensor col_indices, "
        "Tensor values, bool[2] wanted) -> (Tensor, Tensor)"
    )

    def reference(
        self,
        grad: Tensor,
        x: Tensor,
        offsets: Tensor,
        columns: Tensor,
        values: Tensor,
        wanted: Sequence[bool],
    ) -> tuple[Any, ...]:
        def forward(x: Tensor, values: Tensor) -> Tensor:
            return SPARSE_LINEAR.reference(x, offsets, columns, values)

        return gradients_of(forward, (x, values), grad, wanted)

    def check(
        self, grad: Tensor, x: Tensor, offsets: Tensor, columns: Tensor, values: Tensor, *_: Any
    ) -> None:
        SPARSE_LINEAR.check(x, offsets, columns, values, None, "none")
        if grad.shape != (shape := SPARSE_LINEAR.outputs(x, offsets)[0].shape):
            raise self.error(f"grad has shape {tuple(grad.shape)}, but the result has {shape}")

    def explain(self, grad: Tensor, *args: Any) -> None:
        SPARSE_LINEAR.explain(*args)

    def kernel(
        self, grad: Tensor, x: Tensor, offsets: Tensor, columns: Tensor, values: Tensor, *_: Any
    ) -> Kernel | None:
        return Kernel.for_tensors("sparse_linear", "backward", grad, x, values)

    def outputs(
        self,
        grad: Tensor,
        x: Tensor,
        offsets: Tensor,
        columns: Tensor,
        values: Tensor,
        wanted: Sequence[bool],
    ) -> Sequence[Output | None]:
        return [
            Output(like.shape, like.dtype) if flag else None
            for like, flag in zip((x, values), wanted, strict=True)
        ]

    def fields(self, grad_x: Any, grad_values: Any, grad: Operand, *args: Any) -> Fields:
        rows, stride = grad.as_rows(grad.shape, 1)
        written = {"grad_x": grad_x, "grad_values": grad_values}
        return {**_fields(*args[:4]), **written, "grad": rows, "grad_stride": stride}


SPARSE_LINEAR = SparseLinearOp()
_BACKWARD = SparseLinearBackward()


def sparse_linear(
    x: Tensor,
    weight: Tensor | csr.Parts,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`F.linear` for a pruned weight, and then an activation if one is named.

    The weight's gradient is CSR with the same pattern. A NaN in `x` reaches only the outputs that
    use it. The op takes scratch memory, even with `out`.

    Args:
        x: The input.
        weight: A CSR tensor, or its `(crow_indices, col_indices, values)`.
        bias: One value for each output.
        activation: "relu", "tanh", "sigmoid", "silu", "gelu" or "gelu_tanh".
        out: A tensor for the result.

    Example:
        >>> dense = torch.randn(256, 64) * (torch.rand(256, 64) < 0.1)
        >>> y = fused.ops.sparse_linear(torch.randn(8, 64), dense.to_sparse_csr(), None, "gelu")
    """
    return csr.hidden_from_compiler(_unpack_and_call, weight)(x, weight, bias, activation, out)


def _unpack_and_call(
    x: Tensor,
    weight: Tensor | csr.Parts,
    bias: Tensor | None,
    activation: str | None,
    out: Tensor | None,
) -> Tensor:
    (offsets, columns, values), width = csr.unpack(SPARSE_LINEAR, "weight", weight)
    if width is not None and x.shape[-1:] != (width,):
        raise SPARSE_LINEAR.error(
            f"weight has {width} columns, so that must be x's last dimension, "
            f"but x has shape {tuple(x.shape)}"
        )
    if torch_compat.is_any_autocast_enabled():
        x, values, bias = _narrowed(x), _narrowed(values), _narrowed(bias)
    if activation is None:
        activation = "none"
    else:
        SPARSE_LINEAR.check_activation(activation)
    return SPARSE_LINEAR(x, offsets, columns, values, bias, activation, out=out)


def _narrowed(tensor: Any) -> Any:
    """As autocast would pass it to F.linear."""
    if tensor is None or not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor
    device = tensor.device.type
    casts = device != "meta" and torch.is_autocast_enabled(device)
    return tensor.to(torch.get_autocast_dtype(device)) if casts else tensor
