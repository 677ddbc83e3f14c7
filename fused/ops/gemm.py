"""x times a transposed weight, by whichever of torch's libraries is faster here."""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fused.ops.engine import tracing
from fused.ops.engine.layout import span

# Below this many multiplications oneDNN's cost per call outweighs its speed.
_ONEDNN_FROM = 1 << 20


@functools.cache
def _onednn_is_faster() -> bool:
    """MKL, which F.linear calls, runs at half speed on AMD processors with AVX-512."""
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    # SSE4a is a feature that only AMD has.
    features = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return bool(has_both and features.get("sse4a") and features.get("avx512_f"))


def linear(x: Tensor, weight: Tensor) -> Tensor:
    if (
        type(x) is Tensor
        and x.numel() * weight.shape[0] >= _ONEDNN_FROM
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and x.dim() > 1
        and x.shape[-1:] == weight.shape[1:]
        and _onednn_is_faster()
        and torch.backends.mkldnn.enabled
        and weight.is_contiguous()
        and tracing.is_eager([x, weight])
        and not tracing.needs_gradients([x, weight])
        and not torch.is_autocast_enabled("cpu")
    ):
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")
    return F.linear(x, weight)


def linear_into(
    out: Tensor, x: Tensor, weight: Tensor, still_needed: Sequence[Tensor]
) -> Tensor | None:
    """Writes the product to `out`, or returns None if `out` does not suit or is still needed."""
    suits = out.shape == (*x.shape[:-1], len(weight)) and out.is_contiguous() and out.numel() > 0
    alike = all(t.dtype == out.dtype and t.device == out.device for t in still_needed)
    if not (suits and alike) or torch._C._is_any_autocast_enabled():
        return None
    if any(_may_overlap(out, tensor) for tensor in still_needed):
        return None
    rows = out.view(-1, len(weight))
    torch.mm(x.reshape(len(rows), weight.shape[1]), weight.t(), out=rows)
    return out


def _may_overlap(a: Tensor, b: Tensor) -> bool:
    a_span, b_span = (span(t.shape, t.stride(), t.dtype) for t in (a, b))
    return a.data_ptr() < b.data_ptr() + b_span and b.data_ptr() < a.data_ptr() + a_span
