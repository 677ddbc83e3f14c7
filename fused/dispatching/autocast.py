"""Under autocast an op computes in float32 on the devices where its torch counterpart does."""

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fused import torch_compat

if TYPE_CHECKING:
    from fused.dispatching.op import Op

_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}
_HALF_TYPES = (torch.float16, torch.bfloat16)


def devices_that_cast(torch_ops: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(
        device
        for device, key in _KEYS.items()
        if any(torch_compat.has_autocast_rule(f"aten::{name}", key) for name in torch_ops)
    )


def register(op: "Op") -> None:
    for device in op.autocast_devices:
        op.implement(_KEYS[device], functools.partial(_in_float32, op, device))


def _in_float32(op: "Op", device: str, args: tuple[Any, ...]) -> Any:
    narrow = _HALF_TYPES if op.is_widened(*args) else ()
    widened = [a.float() if isinstance(a, Tensor) and a.dtype in narrow else a for a in args]
    with torch.autocast(device, enabled=False):
        result = op.overload(*widened)
    if op.name.endswith("_with_sum"):
        # Autocast widens a norm, but not the addition before it.
        return result[0], result[1].to(torch.result_type(args[0], args[1]))
    return result
