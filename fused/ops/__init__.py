"""Fused ops. Each is also in `torch.ops.fused`, and compiles its kernel when first called."""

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
