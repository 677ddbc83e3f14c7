"""What tracing recorded about a node: its value's shape and dtype, and where the user wrote it."""

import re
from collections.abc import Hashable, Iterable
from typing import Any, TypeGuard
from weakref import WeakKeyDictionary

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node
from torch.fx.node import map_aggregate

Size = int | torch.SymInt

# For each trace that needs it, size expression -> its value on the example inputs.
_EXAMPLE_SIZES: WeakKeyDictionary[Any, dict[Any, int]] = WeakKeyDictionary()


class UserKernel:
    """A call's target that is no op. It writes to nothing, and returns new tensors."""

    __name__: str


def value(node: Node) -> Any:
    """The fake result of a node. torch.export and torch.compile keep it under different keys."""
    return node.meta["val"] if "val" in node.meta else node.meta.get("example_value")


def is_tensor(argument: object) -> TypeGuard[Node]:
    """Whether this is a node that gives one ordinary tensor: not sparse, nested or a subclass."""
    if not isinstance(argument, Node):
        return False
    result = value(argument)
    return type(result) is FakeTensor and result.layout == torch.strided


def size_key(size: Size) -> Hashable:
    """Equal for two sizes only if they are equal on every input. Comparing keys adds no guard."""
    if isinstance(size, int):
        return size
    expression = size.node.expr
    return int(expression) if expression.is_number else expression


def shape_key(sizes: Iterable[Size]) -> tuple[Hashable, ...]:
    return tuple(map(size_key, sizes))


def shape(node: Node) -> tuple[Hashable, ...]:
    return shape_key(value(node).shape)


def example_size(size: Size) -> int | None:
    """The size on the example inputs, or None if it depends on the data."""
    if isinstance(size, int):
        return size
    if size.node.hint is None:
        return None
    known = _EXAMPLE_SIZES.get(size.node.shape_env)
    if known is None:
        return int(size.node.hint)
    expression = size.node.expr
    if expression not in known:
        symbols = {symbol: known[symbol] for symbol in expression.free_symbols & known.keys()}
        known[expression] = int(
            expression.xreplace(size.node.shape_env.backed_var_to_val | symbols)
        )
    return known[expression]


def example_of(node: Node) -> Any:
    """Its result on the example inputs, with tensors that have a layout but no elements."""

    def actual(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return example_size(x) if isinstance(x, torch.SymInt) else x
        shape, strides = ([example_size(n) or 0 for n in sizes] for sizes in (x.shape, x.stride()))
        return torch.empty_strided([n or 1 for n in shape], strides, dtype=x.dtype, device="meta")

    return map_aggregate(value(node), actual)


def set_example_size(size: torch.SymInt, example: int) -> None:
    """For an input's size that was traced at another value than the user's example has."""
    _EXAMPLE_SIZES.setdefault(size.node.shape_env, {})[size.node.expr] = example


def is_packed(tensor: torch.Tensor) -> bool:
    """`is_contiguous` on the example inputs, without the guard that asking would add."""
    expected = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if example_size(size) != 1 and example_size(stride) != expected:
            return False
        expected *= example_size(size) or 0
    return True


def describe_shape(node: Node) -> str:
    sizes = (example_size(size) for size in value(node).shape)
    return "[" + ", ".join("?" if size is None else str(size) for size in sizes) + "]"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def op_name(node: Node) -> str:
    """A short name for messages and pictures, such as `add` or `fused.gelu`."""
    target = node.target
    if isinstance(target, torch._ops.OpOverload):
        prefix = "" if target.namespace == "aten" else f"{target.namespace}."
        return prefix + target._opname
    return target if isinstance(target, str) else getattr(target, "__name__", str(target))


def module_path(node: Node) -> str:
    """The innermost module that ran the node, as `named_modules` spells it."""
    stack = node.meta.get("nn_module_stack")
    return str(next(reversed(stack.values()))[0]) if stack else ""


def source_line(node: Node) -> str:
    """`file:line` of the innermost frame outside torch.nn, or "" if none was recorded."""
    frames = re.findall(r'File "(.+?)", line (\d+)', node.meta.get("stack_trace") or "")
    for file, line in reversed(frames):
        if not re.search(r"[/\\]torch[/\\]", file):
            return f"{file}:{line}"
    return ""
