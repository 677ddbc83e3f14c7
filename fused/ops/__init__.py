"""Fused ops. Each is also in `torch.ops.fused`, and compiles its kernel when first called.

The forms that return the sum are named `*_with_sum` there. `gelu`, `elementwise` and `silu_mul` are
generated from their formulas, so each pair of ops and each way to broadcast has a build of its own.

What every op does
------------------

- **Types.** float32, bfloat16 and float16 are computed in float32 and rounded once. A norm's weight
  and bias may be float32 beside half activations. Autocast gives the dtypes that torch gives.
- **Gradients** come from fused kernels. Double backward, hooks, checkpointing and compiled autograd
  all work. With a torch whose autograd nodes differ from 2.13's, a call costs 10 to 25 µs more.
- **Strides** may be any, but an operand whose last dimension has gaps is copied. `gelu`,
  `elementwise` and `silu_mul` keep the layout of their first full-size operand, and other results
  are contiguous.
- `out=` takes a tensor for the result (a pair, with `return_sum`), which may be an input and
  has no gradient. If it is strided or overlaps an input awkwardly, the result is computed apart and
  copied.
- **The bits** depend on neither the run nor the number of threads, except where
  `linear_add_layer_norm` uses torch's GEMM.

Some calls run the op's plain-torch form, its *reference*, and are right but no faster: other or
mixed dtypes, other devices, `torch.func` transforms, forward-mode gradients, tensor subclasses,
sums over dimensions that are not adjacent, and gradients for the targets or weights of
`cross_entropy`. Inside `with ops.require_kernels():` they raise `ops.KernelUnavailableError`.

Accuracy
--------

Against float64, each result and gradient has at most twice eager's error, or else is within 4 units
in the last place of its largest element (1 for half types), allowing for the rounding of the
inputs. NaN and infinities fall where float64 puts them. With ε = 2⁻²³, an element's error is at
most:

`gelu`, `gelu_tanh`, `silu`
    2 ε · abs(x).
`tanh`
    3 ε of the result.
`sigmoid`
    2 ε · (1 + abs(x) / k) of the result.
`softmax`
    3 ε · (1 + d / k) of the result, where d is the distance below the row's maximum.
the activations' slopes
    3 ε.

Here k is 8 on the CPU and 1 on CUDA. Exponentials below 2⁻¹²⁵ are 0. The error of a long sum does
not grow with its length, except in the two sparse layers. Norms stay accurate on rows far from
zero, and on rows whose squares overflow.

Memory kept between calls
-------------------------

Faulting in a large output takes longer than computing it. So when a CPU result of 2 MiB or more is
freed, its memory is kept for a later one, up to 4 blocks and 512 MiB. `ops.recycled_bytes()` says
how much is kept, and `ops.limit_recycling(0)` frees it and keeps no more.

On a GPU
--------

- Kernels run on torch's current stream, and can be captured in a CUDA graph once they are built.
  Only `hashed_linear` with a COO input or a sparse gradient synchronises.
- A rerun on the same GPU gives the same bits, unless a pointer's alignment differs. To that end,
  the sparse layers' scattered gradients are summed in fixed point, which rounds each of n terms to
  about n · 2⁻⁶¹ of the largest.
- A bad label or CSR index is a device-side assertion, as in torch.

Sparse inputs
-------------

`sparse_linear` and `hashed_linear` take a CSR tensor or its three parts, with int32 or int64
indices. `torch.compile` and `torch.export` can trace only the parts. Columns may come in any order,
and repeated ones add up.

Every call checks the structure, so a weight may be edited in place. A bad index raises an
`ArgumentError` that is also an `IndexError`, and may leave `out` partly written. `in_features`,
buckets, terms and hashed outputs are each limited to 2³¹ − 1.

The hash of hashed_linear
-------------------------

It is the same on every backend, and will not change. Arithmetic is unsigned and wraps, at 64 bits
in `mix64` and `bits`, and at 32 in `mix32` and `h`. Outputs and terms count from 0::

    mix64(x):  x ^= x >> 30;  x *= 0xbf58476d1ce4e5b9
               x ^= x >> 27;  x *= 0x94d049bb133111eb;  x ^= x >> 31
    mix32(x):  x ^= x >> 16;  x *= 0x85ebca6b
               x ^= x >> 13;  x *= 0xc2b2ae35;          x ^= x >> 16

    g      = 0x9e3779b97f4a7c15
    bits   = mix64(mix64(mix64(seed + g) ^ key) + (term + 1) * g)
    h      = mix32(lower_half(bits) + output * (upper_half(bits) | 1))
    bucket = floor(h * len(weight) / 2^32)
    sign   = -1 if h is odd, else +1

The mixers are the finalisers of SplitMix64 and MurmurHash3. The hash is not cryptographic, and
weights from Caffe2's FunHash do not carry over.
"""

from fused.launch.errors import ArgumentError, KernelFallbackWarning, KernelUnavailableError
from fused.launch.settings import instruction_set, parallel_threshold, require_kernels
from fused.launch.shortcut import limit_recycling, recycled_bytes
from fused.ops.cross_entropy import cross_entropy
from fused.ops.elementwise import elementwise
from fused.ops.gelu import gelu
from fused.ops.hashed_layer import HashedLinear
from fused.ops.hashed_linear import hashed_linear
from fused.ops.layer_norm import add_layer_norm, layer_norm
from fused.ops.linear_add_layer_norm import linear_add_layer_norm
from fused.ops.rms_norm import add_rms_norm, rms_norm
from fused.ops.silu_mul import silu_mul
from fused.ops.softmax import softmax
from fused.ops.sparse_layer import SparseLinear
from fused.ops.sparse_linear import sparse_linear
from fused.ops.sums import sum, sum_squares

__all__ = [
    "ArgumentError",
    "HashedLinear",
    "KernelFallbackWarning",
    "KernelUnavailableError",
    "SparseLinear",
    "add_layer_norm",
    "add_rms_norm",
    "cross_entropy",
    "elementwise",
    "gelu",
    "hashed_linear",
    "instruction_set",
    "layer_norm",
    "limit_recycling",
    "linear_add_layer_norm",
    "parallel_threshold",
    "recycled_bytes",
    "require_kernels",
    "rms_norm",
    "silu_mul",
    "softmax",
    "sparse_linear",
    "sum",
    "sum_squares",
]
