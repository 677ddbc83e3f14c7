"""x times a transposed weight, by whichever is fastest here: a library of torch's, or `dots`."""

import functools
import math
import sys
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fused import torch_compat
from fused.launch import cpu, settings, tracing
from fused.launch.kernel import Kernel
from fused.launch.kernel_op import KernelOp
from fused.launch.layout import Operand, Output, span
from fused.launch.plan import Fields

# Below this many multiplications oneDNN's cost per call outweighs its speed.
_ONEDNN_FROM = 1 << 20
# Up to this many rows, a library spends too much of its time rearranging the weight.
_FEW_ROWS = 32
# Reading the weight is all the work, so that instructions for half types gain nothing.
_ONE_TILE = 3
_HALF_INSTRUCTIONS = {
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
}


class Dots(KernelOp):
    """The product on the CPU."""

    name = "dots"
    autocast_devices = ("cpu",)  # Autocast narrows a product.

    def reference(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.linear(x, weight)

    def kernel(self, x: Tensor, weight: Tensor) -> Kernel | None:
        return Kernel.for_tensors("dots", "forward", x, weight)

    def outputs(self, x: Tensor, weight: Tensor) -> Sequence[Output]:
        return [Output((*x.shape[:-1], len(weight)), x.dtype)]

    def fields(self, out: Operand, x: Operand, weight: Operand) -> Fields:
        columns, depth = weight.shape
        rows, stride = x.as_rows(x.shape, 1)
        sizes = {"rows": x.size // depth, "columns": columns, "depth": depth, "x_stride": stride}
        return {"x": rows, "weight": weight.contiguous(), "out": out, **sizes}


DOTS = Dots()


@functools.cache
def _onednn_is_faster() -> bool:
    """MKL, which F.linear calls, runs at half speed on AMD processors with AVX-512."""
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    # SSE4a is a feature that only AMD has.
    return has_both and {"sse4a", "avx512_f"} <= torch_compat.cpu_features()


@functools.cache
def _most_rows_for_dots(dtype: torch.dtype) -> float:
    if sys.platform == "darwin":  # Accelerate has Apple's matrix unit to itself.
        return 0
    if dtype not in _HALF_INSTRUCTIONS:
        return _FEW_ROWS if dtype == torch.float32 else 0
    emulated = torch_compat.cpu_features().isdisjoint(_HALF_INSTRUCTIONS[dtype])
    return math.inf if emulated else _ONE_TILE


def _is_plain_product(x: Tensor, weight: Tensor) -> bool:
    """Whether it may be computed on the CPU behind torch's back."""
    return (
        not tracing.needs_gradients((x, weight))
        and tracing.is_eager((x, weight))
        and x.is_cpu
        and weight.is_cpu
        and x.dtype == weight.dtype
        and weight.dim() == 2
        and x.shape[-1:] == weight.shape[1:]
        and weight.is_contiguous()
        and not torch_compat.is_any_autocast_enabled()
    )


def _suits_dots(x: Tensor, weight: Tensor) -> bool:
    backend = settings.backend_for(x.device)
    return (
        isinstance(backend, cpu.CpuBackend)
        and backend.name != "scalar"
        and 0 < x.numel() <= weight.shape[1] * _most_rows_for_dots(x.dtype)
        and weight.numel() > 0
    )


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        _onednn_is_faster()
        and bool(torch.backends.mkldnn.enabled)
        and x.dtype == torch.float32
        and x.dim() > 1
        and x.numel() * weight.shape[0] >= _ONEDNN_FROM
    )


def linear(x: Tensor, weight: Tensor) -> Tensor:
    product = DOTS.shortcut.call((x, weight), None, True)
    if product is not None and product is not True:
        return product
    if _is_plain_product(x, weight):
        if _suits_dots(x, weight):
            return DOTS(x, weight)
        if _suits_onednn(x, weight):
            return torch_compat.onednn_linear(x, weight)
    return F.linear(x, weight)


def linear_into(
    out: Tensor, x: Tensor, weight: Tensor, still_needed: Sequence[Tensor]
) -> Tensor | None:
    """Writes the product to `out`, or returns None if `out` does not suit or is still needed."""
    suits = out.shape == (*x.shape[:-1], len(weight)) and out.is_contiguous() and out.numel() > 0
    alike = all(t.dtype == out.dtype and t.device == out.device for t in still_needed)
    if not (suits and alike) or torch_compat.is_any_autocast_enabled():
        return None
    if any(_may_overlap(out, tensor) for tensor in still_needed):
        return None
    if DOTS.shortcut.call((x, weight), out, True) is not None:
        return out
    if _is_plain_product(x, weight) and _suits_dots(x, weight):
        return DOTS(x, weight, out=out)
    rows = out.view(-1, len(weight))
    torch.mm(x.reshape(len(rows), weight.shape[1]), weight.t(), out=rows)
    return out


def _may_overlap(a: Tensor, b: Tensor) -> bool:
    a_span, b_span = (span(t.shape, t.stride(), t.dtype) for t in (a, b))
    return a.data_ptr() < b.data_ptr() + b_span and b.data_ptr() < a.data_ptr() + a_span
