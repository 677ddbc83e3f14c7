"""Tries a kernel on made-up values, so that a wrong one never gets into the graph."""

from collections.abc import Sequence
from typing import Any

import torch

from fused.checking import arrays
from fused.graph.replacing.kernel import CheckedKernel
from fused.graph.replacing.templates import Blank
from fused.graph.replacing.verdict import results_in, share_memory

_LARGE = 30  # The exponential of some such values overflows, and their squares fit float16.


def fault_of(kernel: CheckedKernel, blanks: Sequence[Any], gradients: Sequence[bool]) -> str:
    """Empty if it agrees, or if made-up values cannot tell. The first real call is checked too."""
    generator = torch.Generator().manual_seed(0)
    earlier: Sequence[Any] = ()
    devices = {each.device for each in blanks if isinstance(each, Blank) and each.device.index}
    with torch.random.fork_rng(devices), torch.inference_mode(False):
        for scale in (1, _LARGE):
            if (values := _made_up(kernel, blanks, scale, generator)) is None:
                continue
            has_gradients = scale == 1 and any(gradients)
            for each, is_needed in zip(values, gradients, strict=True):
                if has_gradients and is_needed:
                    each.requires_grad_()
            with torch.set_grad_enabled(has_gradients):
                verdict = kernel.judge(values)
                if isinstance(verdict.error, PermissionError):  # A capture may write no file.
                    return ""
                if verdict.fault:
                    large = "on large values " if scale == _LARGE else ""
                    return large + kernel.describe(values, verdict)
                if has_gradients:  # This check is dear, and the first call need not repeat it.
                    kernel.settle(values, verdict)
            if share_memory(earlier, earlier := results_in(verdict.result)):
                return f"{kernel.name} returns the same memory from every call"
    return ""


def _made_up(
    kernel: CheckedKernel, blanks: Sequence[Any], scale: float, generator: torch.Generator
) -> list[Any] | None:
    """None if the reference takes none. Integers are zero, since a wrong index can crash."""
    for is_signed in (True, False):
        values, factor = [], scale
        for blank in blanks:
            values.append(blank.empty() if isinstance(blank, Blank) else blank)
            if isinstance(blank, Blank) and arrays.is_array(values[-1]):
                memory = arrays.memory_of(values[-1])
                drawn = torch.randn(len(memory), generator=generator, device="cpu")
                if memory.is_floating_point() or memory.is_complex():
                    memory.copy_(factor * (drawn if is_signed else drawn.abs()))
                    factor = 1
                else:
                    memory.copy_((drawn > 0) & (memory.dtype is torch.bool))
        try:
            with torch.no_grad():
                results = results_in(kernel.passing(kernel.reference, values)(*values))
            if not any(each.isnan().any() for each in results):
                return values
        except Exception:
            continue
    return None
