"""Tensors and NumPy arrays alike: finding them in arguments, and copying them with their layout."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

Array = Any
_LONGEST_NEST = 1000  # A longer list is data, and is passed as it is.
_ALIGNMENT = 64


def is_array(value: Any) -> bool:
    """Of a kind that can be copied. Sparse, quantized and subclassed ones cannot."""
    if type(value) is np.ndarray:
        return bool(value.size) and value.dtype.kind in "biufc"
    torch = sys.modules.get("torch")
    if torch is None or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    is_odd = value.is_nested or value.is_meta or value.is_quantized or value.is_conj()
    return value.layout == torch.strided and not (is_odd or value.is_neg()) and value.numel() > 0


def is_floating(array: Array) -> bool:
    if isinstance(array, np.ndarray):
        return bool(array.dtype.kind == "f")
    return bool(array.is_floating_point())


def leaves_of(value: Any) -> list[Any]:
    if not _is_nest(value):
        return [value]
    items = value.values() if isinstance(value, dict) else value
    return [leaf for each in items for leaf in leaves_of(each)]


def map_arrays(value: Any, change: Callable[[Array], Array]) -> Any:
    if not any(map(is_array, leaves_of(value))):
        return value
    if not _is_nest(value):
        return change(value)
    if isinstance(value, dict):
        return {key: map_arrays(each, change) for key, each in value.items()}
    return getattr(value, "_make", type(value))(map_arrays(each, change) for each in value)


def _is_nest(value: Any) -> bool:
    is_named = isinstance(value, tuple) and hasattr(value, "_make")
    return (is_named or type(value) in (list, tuple, dict)) and len(value) <= _LONGEST_NEST


def strides_of(array: Array) -> tuple[int, ...]:
    return tuple(array.strides if isinstance(array, np.ndarray) else array.stride())


def layout_of(array: Array) -> tuple[Any, ...]:
    return tuple(array.shape), strides_of(array), str(array.dtype), getattr(array, "device", None)


def copy_of(array: Array) -> Array:
    """With the same strides and alignment, since a kernel's path and speed depend on them."""
    if isinstance(array, np.ndarray):
        steps = [(size - 1) * step for size, step in zip(array.shape, array.strides, strict=True)]
        memory = np.empty(sum(map(abs, steps)) + array.itemsize + _ALIGNMENT, np.uint8)
        start = -sum(min(step, 0) for step in steps)
        start += (array.ctypes.data - memory.ctypes.data - start) % _ALIGNMENT
        copy: Array = np.ndarray(array.shape, array.dtype, memory, start, array.strides)
    else:
        start = array.data_ptr() % _ALIGNMENT // array.itemsize
        memory = array.new_empty(start + len(memory_of(array)), pin_memory=array.is_pinned())
        copy = memory.as_strided(array.shape, array.stride(), start).detach()
        if type(array) is not type(copy):
            copy = type(array)(copy, requires_grad=False)
        vars(copy.requires_grad_(array.requires_grad)).update(vars(array))
    write(copy, array)
    return copy


def memory_of(array: Array) -> Array:
    """What to write its values through. torch cannot write to a tensor whose elements overlap."""
    if isinstance(array, np.ndarray):
        return array
    steps = ((size - 1) * step for size, step in zip(array.shape, array.stride(), strict=True))
    return array.detach().as_strided((sum(steps) + 1,), (1,))


def write(target: Array, source: Array) -> None:
    """They have the same layout."""
    if isinstance(target, np.ndarray):
        np.copyto(target, source)
        return
    with sys.modules["torch"].inference_mode(target.is_inference()):
        memory_of(target).copy_(memory_of(source))


def is_same(first: Array, second: Array) -> bool:
    """A NaN equals itself."""
    if layout_of(first) != layout_of(second):
        return False
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second) or first.tobytes() == second.tobytes()
    torch = sys.modules["torch"]
    bits = getattr(torch, f"int{8 * min(first.itemsize, 8)}")
    mine, theirs = (memory_of(each).view(bits) for each in (first, second))
    if first.is_cpu:  # NumPy is several times faster at this.
        return np.array_equal(mine.numpy(), theirs.numpy())
    return bool(torch.equal(mine, theirs))
