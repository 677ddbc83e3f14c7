"""`hashed_linear`: a sparse input times a virtual matrix that is hashed into one short vector."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused import torch_compat
from fused.dispatching.autograd import Saved, gradients_of
from fused.dispatching.op import BackwardOp, Op
from fused.launch.kernel import Kernel
from fused.launch.layout import Operand, Output, contiguous
from fused.launch.plan import Fields
from fused.ops.sparse import csr, hashing

# Sorting one share of a sparse gradient takes about as long as scanning this many buckets.
_BUCKETS_PER_SHARE = 16
_OPERANDS = (
    "Tensor values, Tensor crow_indices, Tensor col_indices, Tensor weight, Tensor? mixing, "
    "int out_features, int? in_features, int seed"
)


class Layer(NamedTuple):
    """The arguments that the op and its gradients share, as tensors or as operands."""

    values: Any
    offsets: Any
    keys: Any
    weight: Any
    mixing: Any
    outputs: int
    inputs: int | None
    seed: int

    @property
    def terms(self) -> int:
        return 1 if self.mixing is None else self.mixing.shape[0]

    @property
    def shares(self) -> int:
        """How many products make up the result, and so the weight's gradient."""
        return self.values.shape[0] * self.terms * self.outputs

    @property
    def result_shape(self) -> tuple[int, int]:
        return self.offsets.shape[0] - 1, self.outputs

    def kernel(self, direction: str, grad: Tensor | None = None) -> Kernel | None:
        floats = (self.values, self.weight, self.mixing, grad)
        return Kernel.for_tensors("hashed_linear", direction, *floats)

    def fields(self) -> Fields:
        return {
            **csr.fields(self.offsets, self.keys, self.values),
            "weight": self.weight.contiguous(),
            "mixing": contiguous(self.mixing),
            "rows": self.offsets.size - 1,
            "inputs": -1 if self.inputs is None else self.inputs,
            "outputs": self.outputs,
            "buckets": self.weight.size,
            "terms": self.terms,
            "seed": self.seed,
        }

    def expanded(self, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """Each entry's row, and for each (entry, term, output) the bucket and its factor."""
        csr.check_structure(HASHED_LINEAR, self.offsets, self.keys, self.inputs)
        size = self.weight.shape[0]
        buckets, is_minus = hashing.locate(self.keys, self.terms, self.outputs, size, self.seed)
        factors = self.values.to(dtype)[:, None, None]
        if self.mixing is not None:
            factors = factors * self.mixing.to(dtype)[:, None]
        rows = csr.row_of_each_entry(self.offsets, self.values.shape[0])
        return rows, buckets, torch.where(is_minus, -factors, factors)


class HashedLinearOp(Op):
    schema = f"hashed_linear({_OPERANDS}, bool sparse_grad) -> Tensor"

    def reference(self, *args: Any) -> Tensor:
        layer, sparse_grad = Layer(*args[:-1]), args[-1]
        dtype, wide = csr.dtypes_for(layer.values, layer.weight, layer.mixing)
        rows, buckets, factors = layer.expanded(wide)
        # A sparse gradient cannot pass through a cast.
        table = layer.weight if sparse_grad else layer.weight.to(wide)
        weights = table.gather(0, buckets.flatten(), sparse_grad=sparse_grad).view(buckets.shape)
        products = (factors * weights).sum(1)
        sums = products.new_zeros(layer.result_shape)
        return sums.scatter_add(0, rows[:, None].expand(products.shape), products).to(dtype)

    def check(self, *args: Any) -> None:
        layer = Layer(*args[:-1])
        csr.check_shapes(self, layer.offsets, layer.keys, layer.values)
        for name, vector in (("weight", layer.weight), ("mixing", layer.mixing)):
            if vector is not None and (vector.dim() != 1 or not 0 < vector.numel() <= csr.MAX_SIZE):
                raise self.error(
                    f"{name} must be a vector of 1 to {csr.MAX_SIZE} elements, "
                    f"but has shape {tuple(vector.shape)}"
                )
        if not 1 <= layer.outputs <= csr.MAX_SIZE:
            raise self.error(f"out_features must be 1 to {csr.MAX_SIZE}, but is {layer.outputs}")
        if layer.inputs is not None and layer.inputs < 0:
            raise self.error(f"in_features must be None or 0 or more, but is {layer.inputs}")

    def explain(self, *args: Any) -> None:
        layer = Layer(*args[:-1])
        csr.check_structure(self, layer.offsets, layer.keys, layer.inputs)

    def kernel(self, *args: Any) -> Kernel | None:
        return Layer(*args[:-1]).kernel("forward")

    def outputs(self, *args: Any) -> Sequence[Output]:
        return [Output(Layer(*args[:-1]).result_shape, args[0].dtype)]

    def fields(self, out: Operand, *args: Any) -> Fields:
        return {"out": out, **Layer(*args[:-1]).fields()}

    def save(self, result: Tensor, *args: Any) -> Saved:
        return args[:5], args[5:]

    def backward(self, wanted: Sequence[bool], grad: Tensor, *args: Any) -> Sequence[Any]:
        for_values, _, _, for_weight, for_mixing, *_ = wanted
        *operands, sparse_grad = args
        layer, is_sparse = Layer(*operands), for_weight and sparse_grad
        as_shares = is_sparse and layer.shares * _BUCKETS_PER_SHARE < layer.weight.numel()
        flags = (for_values, for_weight and not as_shares, for_mixing, as_shares)
        grad_values, grad_weight, grad_mixing, buckets, shares = _BACKWARD(grad, *layer, flags)
        if as_shares:
            size = layer.weight.shape
            unsummed = torch.sparse_coo_tensor(buckets[None], shares, size, check_invariants=False)
            grad_weight = unsummed.coalesce().to(grad.dtype)
        elif is_sparse:
            grad_weight = grad_weight.to_sparse()
        return grad_values, None, None, grad_weight, grad_mixing


class HashedLinearBackward(BackwardOp):
    """The gradients of values, weight and mixing, and that of weight as unsummed shares."""

    schema = (
        f"hashed_linear_backward(Tensor grad, {_OPERANDS}, bool[4] wanted) "
        "-> (Tensor, Tensor, Tensor, Tensor, Tensor)"
    )

    def reference(self, grad: Tensor, *args: Any) -> tuple[Any, ...]:
        layer, (*wanted, as_shares) = Layer(*args[:-1]), args[-1]

        def forward(values: Tensor, weight: Tensor, mixing: Tensor | None) -> Tensor:
            varied = layer._replace(values=values, weight=weight, mixing=mixing)
            return HASHED_LINEAR.reference(*varied, False)

        floats = (layer.values, layer.weight, layer.mixing)
        found = gradients_of(forward, floats, grad, wanted) if any(wanted) else (None,) * 3
        if not as_shares:
            return *found, None, None
        rows, buckets, factors = layer.expanded(csr.dtypes_for(grad)[1])
        return *found, buckets.flatten(), (factors * grad[rows, None]).flatten()

    def check(self, grad: Tensor, *args: Any) -> None:
        HASHED_LINEAR.check(*args)
        layer = Layer(*args[:-1])
        if grad.shape != layer.result_shape:
            raise self.error(
                f"grad has shape {tuple(grad.shape)}, but the result has {layer.result_shape}"
            )
        if args[-1][2] and layer.mixing is None:
            raise self.error("the gradient of mixing is wanted, but mixing is None")

    def explain(self, grad: Tensor, *args: Any) -> None:
        HASHED_LINEAR.explain(*args)

    def kernel(self, grad: Tensor, *args: Any) -> Kernel | None:
        return Layer(*args[:-1]).kernel("backward", grad)

    def outputs(self, grad: Tensor, *args: Any) -> Sequence[Output | None]:
        layer, (*wanted, as_shares) = Layer(*args[:-1]), args[-1]
        shapes = (layer.values.shape, layer.weight.shape, (layer.terms,))
        possible = [Output(shape, grad.dtype) for shape in shapes]
        possible += [Output((layer.shares,), dtype) for dtype in (torch.int64, torch.float32)]
        flags = (*wanted, as_shares, as_shares)
        return [output if flag else None for output, flag in zip(possible, flags, strict=True)]

    def fields(self, *args: Any) -> Fields:
        names = ("grad_values", "grad_weight", "grad_mixing", "share_buckets", "shares")
        grad, *operands, _ = args[len(names) :]
        rows, stride = grad.as_rows(grad.shape, 1)
        written = dict(zip(names, args, strict=False))
        return {**Layer(*operands).fields(), **written, "grad": rows, "grad_stride": stride}


HASHED_LINEAR = HashedLinearOp()
_BACKWARD = HashedLinearBackward()


def hashed_linear(
    input: Tensor | csr.Parts,
    weight: Tensor,
    out_features: int,
    mixing: Tensor | None = None,
    *,
    seed: int = 0,
    sparse_grad: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`input @ W`, for a matrix W that is never stored.

    Each of its elements is made of signed elements of `weight`, which a hash chooses::

        W[key, output] = sum over terms of
            mixing[term] * sign(key, output, term) * weight[bucket(key, output, term)]

    The backward pass sums into up to 16 float32 tables the size of `weight`, so that its bits do
    not depend on the number of threads. `help(fused.ops)` specifies the hash.

    Args:
        input: A CSR or COO matrix, or `(crow_indices, keys, values)` with any integers as keys.
        weight: The shared weights, one for each bucket.
        out_features: The number of outputs.
        mixing: A factor for each term. Without it there is one term, with a factor of 1.
        seed: The seed of the hash, of up to 64 bits.
        sparse_grad: Give the weight a sparse gradient. torch's SGD then allows no weight decay.
        out: A tensor for the result.

    Example:
        >>> features = torch.tensor([0, 2, 3]), torch.tensor([7, 2**60, -5]), torch.ones(3)
        >>> y = fused.ops.hashed_linear(features, torch.randn(4096), 32)
    """
    call = csr.hidden_from_compiler(_unpack_and_call, input)
    return call(input, weight, out_features, mixing, seed, sparse_grad, out)


def _unpack_and_call(
    input: Tensor | csr.Parts,
    weight: Tensor,
    out_features: int,
    mixing: Tensor | None,
    seed: int,
    sparse_grad: bool,
    out: Tensor | None,
) -> Tensor:
    width: int | None
    if isinstance(input, Tensor) and input.is_sparse:
        (offsets, keys, values), width = _compress(input), input.shape[1]
    else:
        (offsets, keys, values), width = csr.unpack(HASHED_LINEAR, "input", input)
    layer = (values, offsets, keys, weight, mixing, out_features, width, checked_seed(seed))
    return HASHED_LINEAR(*layer, sparse_grad, out=out)


def checked_seed(seed: Any) -> int:
    if not isinstance(seed, Integral) or not -(2**63) <= int(seed) < 2**64:
        raise HASHED_LINEAR.error(f"seed must be an integer of at most 64 bits, but is {seed!r}")
    return hashing.as_signed(int(seed))


def _compress(matrix: Tensor) -> csr.Parts:
    """A COO matrix in CSR. torch's own conversion trusts the indices, and writes where they say."""
    if (matrix.sparse_dim(), matrix.dense_dim()) != (2, 0):
        raise HASHED_LINEAR.error(
            f"input must be a matrix with two sparse dimensions, but has shape "
            f"{tuple(matrix.shape)} with {matrix.sparse_dim()}"
        )
    for name, indices, size in zip(
        ("row", "column"), torch_compat.unchecked_indices(matrix), matrix.shape, strict=True
    ):
        csr.check_range(HASHED_LINEAR, f"{name} indices", indices, size)
    matrix = matrix.coalesce()
    rows, keys = matrix.indices()
    if (rows[1:] < rows[:-1]).any():
        raise csr.StructureError(
            "hashed_linear: input is marked as coalesced, but its row indices are not sorted"
        )
    boundaries = torch.arange(matrix.shape[0] + 1, device=rows.device)
    return torch.searchsorted(rows.contiguous(), boundaries), keys, matrix.values()
