"""What makes two calls alike, and the name of a call's row."""

import enum
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from fused.graph.callables.arguments import Argument, Arguments
from fused.graph.nodes.values import dtype_name
from fused.harness.recording.calls import Modes, RecordedCall

_SCALARS = (int, float, complex, str, bytes, type(None), enum.Enum, np.generic, slice)
_SCALARS += (torch.dtype, torch.device, torch.memory_format)  # type: ignore[assignment]
# Such attributes say which layer a module is, and not what it computes.
_IDENTIFIER = re.compile(r"(.*_)?(idx|index|id|name|prefix)|layer_num(ber)?")
_LONGEST_NEST, _LONGEST_WORD = 1000, 32


def key_of(value: Any) -> object:
    if isinstance(value, Tensor):
        if value.is_nested or value.layout is not torch.strided:
            return value.layout, value.dtype, value.is_nested or value.shape
        # Along an axis of one element, a stride makes no difference.
        strides = tuple(s if n > 1 else 0 for n, s in zip(value.shape, value.stride(), strict=True))
        return value.shape, strides, value.dtype, value.device
    if isinstance(value, _SCALARS):
        return repr(value)
    if isinstance(value, np.ndarray):
        return value.shape, value.strides, value.dtype
    if isinstance(value, Mapping | list | tuple) and len(value) > _LONGEST_NEST:
        return type(value), len(value)
    if isinstance(value, Mapping):
        return tuple((repr(name), key_of(each)) for name, each in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(key_of, value))
    if isinstance(value, nn.Module):
        return type(value), tuple(settings_of(value).items())
    return getattr(value, "__qualname__", type(value))


def settings_of(module: nn.Module) -> dict[str, str]:
    """Its weights' shapes and its plain attributes, with those of its sub-modules."""
    found = {"class": type(module).__name__}
    for path, part in module.named_modules():
        held = (*part._parameters.items(), *part._buffers.items(), *vars(part).items())
        for name, value in held:
            items = value if isinstance(value, list | tuple) else [value]
            is_plain = all(isinstance(each, (Tensor, *_SCALARS)) for each in items)
            if is_plain and not (name.startswith("_") or _IDENTIFIER.fullmatch(name)):
                found[f"{path}.{name}".lstrip(".")] = _spelled(value)
    return found


def details_of(arguments: Arguments, modes: Modes) -> dict[str, str]:
    tensors = [each for argument in arguments for each in _tensors_in(argument.value)]
    strides = [str(each.stride()) for each in tensors if _is_strided(each)]
    return {
        "grad": "inference" if modes.is_inference else "on" if modes.has_gradients else "off",
        "autocast": ", ".join(dtype_name(dtype) for _, dtype in modes.autocast) or "off",
        "strides": " ".join(strides),
    }


def name_rows(calls: Sequence[RecordedCall]) -> None:
    """By their arguments, and where those read alike, by what else tells them apart."""
    alike: dict[str, list[RecordedCall]] = {}
    for call in calls:
        words = (
            _word(each)
            for each in call.arguments
            if not (each.is_default or (each.is_keyword_only and each.value is None))
        )
        alike.setdefault(", ".join(words) or "no arguments", []).append(call)
    for name, group in alike.items():
        names = [name] * len(group)
        for detail in dict.fromkeys(key for call in group for key in call.details):
            values = (call.details.get(detail) for call in group)
            longer = [f"{n}, {detail}={v}" for n, v in zip(names, values, strict=True)]
            names = longer if len(set(longer)) > len(set(names)) else names
        seen: Counter[str] = Counter()
        for call, own in zip(group, names, strict=True):
            seen[own] += 1
            call.name = own if names.count(own) == 1 else f"{own} #{seen[own]}"


def _word(argument: Argument) -> str:
    is_named = argument.name and isinstance(argument.value, _SCALARS)
    return (f"{argument.name}=" if is_named else "") + _spelled(argument.value)


def _spelled(value: Any) -> str:
    if isinstance(value, Tensor) and not value.is_nested:
        words = ["x".join(map(str, value.shape)) or "scalar"]
        words += [] if value.dtype is torch.float32 else [dtype_name(value.dtype)]
        words += [] if value.is_cpu else [str(value.device)]
        words += ["strided"] if _is_strided(value) else []
        return " ".join(words)
    if isinstance(value, np.ndarray):
        return f"{'x'.join(map(str, value.shape))} {value.dtype}"
    if isinstance(value, Mapping | list | tuple):
        items = list(value.values() if isinstance(value, Mapping) else value)
        return f"[{', '.join([*map(_spelled, items[:4]), *['…'] * (len(items) > 4)])}]"
    if isinstance(value, _SCALARS):
        return repr(value).removeprefix("torch.")[:_LONGEST_WORD]
    return str(getattr(value, "__name__", type(value).__name__))


def _is_strided(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_contiguous())


def _tensors_in(value: Any) -> Iterator[Tensor]:
    return (each for each in pytree.tree_leaves(value) if isinstance(each, Tensor))
