"""Whether this processor gains from multiplying in a narrow type."""

import functools
import time
from collections.abc import Callable

import torch

from fused.launch import cpu, settings
from fused.runtime.kernels.activations import NO_ACTIVATION
from fused.runtime.kernels.linear import LINEAR
from fused.runtime.kernels.narrow_linear import NARROW_LINEAR, WordPacking
from fused.runtime.kernels.rounding import ROUND
from fused.runtime.kernels.weight_formats import PANEL_WIDTHS, Packing

_ROWS, _DEPTH, _COLUMNS, _TURNS = 48, 512, 256, 25
# Some processors' bfloat16 instructions are twice as fast as float32's, and others' are no faster.
_LEAST_GAIN = 1.25


def why_not_multiply_in(dtype: torch.dtype) -> str | None:
    """None if that is faster than multiplying in float32."""
    backend = settings.backend_for(torch.device("cpu"))
    if not isinstance(backend, cpu.CpuBackend) or dtype not in backend.product_types:
        return "this processor has no instructions for them"
    if dtype == torch.bfloat16 and _gain_of_bfloat16(backend) < _LEAST_GAIN:
        return "this processor's instructions for them gain nothing over float32's"
    return None


@functools.cache
def _gain_of_bfloat16(backend: cpu.CpuBackend) -> float:
    x, weight = torch.ones(_ROWS + _COLUMNS, _DEPTH, dtype=torch.float32, device="cpu").split(
        [_ROWS, _COLUMNS]
    )
    layout = _COLUMNS, _DEPTH, PANEL_WIDTHS[backend.name], torch.bfloat16
    wide = x, Packing(*layout)(weight), None, _COLUMNS, NO_ACTIVATION
    narrow = ROUND(x, None, None), WordPacking(*layout)(weight), None, _COLUMNS, _DEPTH
    sides = lambda: LINEAR(*wide), lambda: NARROW_LINEAR(*narrow, NO_ACTIVATION)
    turns = [list(map(_seconds, sides)) for _ in range(_TURNS)]
    before, after = map(min, zip(*turns, strict=True))
    return float(before / after)


def _seconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started
