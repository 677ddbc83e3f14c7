"""Which nodes write to memory, and which values may share it.

Captured graphs are not functional, and a fused op reads all of its operands at one moment. So
a match is sound only if nothing in between wrote to them. Every doubt counts as a write.
"""

import bisect
import functools
import inspect
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, Node

from fused.graph.nodes.calls import PRIVATE_WRITE, name_of
from fused.graph.nodes.values import UserKernel, op_name, value

_MAY_RETURN_INPUT = ("cast", "dropout", "getitem", "unsqueeze")
# Composite ops promise nothing in their schema; these are known to allocate their result.
_ALLOCATING = ("conv1d", "conv2d", "conv3d", "batch_norm", "group_norm", "matmul", "clone", "cat")
# torch's, and the op that transformers traces in its place for any type but bfloat16.
GROUPED_PRODUCTS = ("_grouped_mm", "transformers.grouped_mm_fallback")
# These update running statistics or renormalise a table, and their names do not say so.
_QUIET_WRITERS = ("batch_norm", "instance_norm", "embedding", "rrelu")
_MODE_SWITCHES = ("grad_enabled", "autocast", "inference_mode", "stream", "saved_tensors_hooks")
_WRITING_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_WRITING_NAMES = {"setitem", "setattr", *(f"i{name}" for name in _WRITING_OPERATORS.split())}


class Effects:
    """An analysis of one graph, linear in its size, that stays valid as matches are replaced."""

    def __init__(self, graph: Graph, same_memory: Iterable[tuple[Node, Node]] = ()) -> None:
        self._parent: dict[Node, Node] = {}
        for pair in same_memory:
            self.join(*pair)
        self._events: list[Node] = []  # Writes and changes of mode, in running order.
        self._targets: dict[Node, list[Node]] = {}
        fresh: set[Node] = set()
        for node in graph.nodes:
            node.meta.pop(PRIVATE_WRITE, None)
            if not node.op.startswith("call"):
                continue
            if isinstance(node.target, UserKernel):
                fresh.add(node)
                continue
            targets = _written(node)
            if _is_private(node, targets, fresh):
                node.meta[PRIVATE_WRITE] = True
                fresh.add(node)
                continue
            if targets or _switches_mode(node):
                self._events.append(node)
                self._targets[node] = targets
            if not _writes_in_place(node) and allocates(node):
                fresh.add(node)
            else:
                for source in _may_alias(node):
                    self.join(node, source)
        # The caller may pass one tensor twice, or a view of a buffer.
        self._outside = {self._find(n) for n in graph.nodes if n.op in ("placeholder", "get_attr")}
        self._last_write = {
            self._find(target): event
            for event in filter(_writes_in_place, self._events)
            for target in self._targets[event]
        }

    def join(self, node: Node, existing: Node) -> None:
        """Record that `node` may share memory with `existing`."""
        first, second = self._find(node), self._find(existing)
        if first is not second:
            self._parent[first] = second

    def between(self, first: Node, last: Node, values: Iterable[Node]) -> Node | None:
        """A node within the span that changes the mode, or may write to one of `values`."""
        start = bisect.bisect(self._events, first)
        events = self._events[start : bisect.bisect(self._events, last, start)]
        groups = {self._find(node) for node in values} if events else set()
        outside = not groups.isdisjoint(self._outside)
        for event in events:
            written = {self._find(target) for target in self._targets[event]}
            if not written or written & groups or (outside and written & self._outside):
                return event
        return None

    def after(self, last: Node, values: Iterable[Node]) -> Node | None:
        """A later in-place op on one of `values`. Autograd itself catches the doubtful cases."""
        writes = (self._last_write.get(self._find(node)) for node in values)
        return next((write for write in writes if write is not None and write > last), None)

    def is_event(self, node: Node) -> bool:
        """Whether the node changes a mode, or may write to more than its own temporary."""
        return node in self._targets

    def is_written(self, node: Node) -> bool:
        """Whether an in-place op may write to this value."""
        return self._find(node) in self._last_write

    def _find(self, node: Node) -> Node:
        while (parent := self._parent.get(node)) is not None:
            # Halving the path keeps long chains of views cheap.
            self._parent[node] = self._parent.get(parent, parent)
            node = self._parent[node]
        return node


def _is_private(node: Node, targets: list[Node], fresh: set[Node]) -> bool:
    """Whether this writes only to a temporary that has no other user, as `h += r` mostly does."""
    if len(targets) != 1 or not node.args or targets[0] is not node.args[0]:
        return False
    return _writes_in_place(node) and targets[0] in fresh and len(targets[0].users) == 1


def _switches_mode(node: Node) -> bool:
    if isinstance(node.target, torch._ops.OperatorBase):
        return False
    return any(word in op_name(node) for word in _MODE_SWITCHES)


def _writes_in_place(node: Node) -> bool:
    """Whether the node writes to its first argument, or to `out`."""
    if isinstance(node.target, torch._ops.OpOverload):
        return bool(node.target._schema.is_mutable)
    name = op_name(node)
    if name.startswith("__"):
        return name.strip("_") in _WRITING_NAMES
    if name.endswith("_"):
        return node.target not in (operator.and_, operator.or_, operator.not_, operator.is_)
    return name in _WRITING_NAMES or "out" in node.kwargs or bool(_option(node, "inplace"))


def _option(node: Node, parameter: str) -> Any:
    """An argument of a Python function, however it was passed."""
    if parameter in node.kwargs or not inspect.isfunction(node.target):
        return node.kwargs.get(parameter)
    names = node.target.__code__.co_varnames[: node.target.__code__.co_argcount]
    return dict(zip(names, node.args, strict=False)).get(parameter)


def _written(node: Node) -> list[Node]:
    target, name = node.target, op_name(node)
    if any(word in name for word in _QUIET_WRITERS) and _updates_state(node):
        return _tensors_in([node.args[1:], node.kwargs]) + _tensors_in(
            node.args[:1] if _writes_in_place(node) else ()
        )
    if isinstance(target, torch._ops.OpOverload):
        if not target._schema.is_mutable:
            return []
        given = dict(zip((a.name for a in target._schema.arguments), node.args, strict=False))
        given |= node.kwargs
        written = (a for a in target._schema.arguments if a.alias_info and a.alias_info.is_write)
        return _tensors_in([given.get(argument.name) for argument in written])
    if not _is_torch_function(node):
        return _tensors_in([node.args, node.kwargs])
    if _writes_in_place(node):
        return _tensors_in(node.kwargs.get("out") or node.args[:1] or node.kwargs)
    return []


def _updates_state(node: Node) -> bool:
    if "embedding" in op_name(node):
        return _option(node, "max_norm") is not None or _writes_in_place(node)
    # The flag has several names and places, but a norm in training always passes a True.
    flags = [argument for argument in node.args if isinstance(argument, bool)]
    return any(flags[:1]) or any(flag is True for flag in node.kwargs.values())


def _is_torch_function(node: Node) -> bool:
    """Whether torch's naming conventions hold: not for sub-graphs, modules and users' ops."""
    if node.op == "call_method":
        return True
    if node.op == "call_module":
        return False
    if isinstance(node.target, torch._ops.OpOverloadPacket):
        overloads = (getattr(node.target, name) for name in node.target.overloads())
        return not any(overload._schema.is_mutable for overload in overloads)
    home = getattr(node.target, "__module__", None) or ""
    plain = ("torch", "torch.functional", "torch.nn.functional", "_operator", "builtins", "math")
    return home in plain or home.startswith("torch._C")


def _tensors_in(arguments: Any) -> list[Node]:
    found: list[Node] = []
    torch.fx.node.map_arg(arguments, found.append)
    return [node for node in found if isinstance(value(node), torch.Tensor | tuple | list)]


def _may_alias(node: Node) -> list[Node]:
    if not isinstance(value(node), torch.Tensor | tuple | list):
        return []
    if isinstance(node.target, torch._ops.OpOverload) and _writes_in_place(node):
        return _tensors_in(node.args) if op_name(node) == "set_" else _written(node)
    if node.target in (operator.iadd, operator.isub, operator.imul, operator.itruediv):
        return _tensors_in(node.args[:1])
    return _tensors_in([node.args, node.kwargs])


def allocates(node: Node) -> bool:
    """Whether the result surely shares memory with no argument."""
    if isinstance(node.target, UserKernel):
        return True
    name = name_of(node)
    if name is not None:
        return name not in _MAY_RETURN_INPUT
    if isinstance(node.target, torch._ops.OpOverload):
        return _overload_allocates(node.target) or op_name(node) in GROUPED_PRODUCTS
    return op_name(node) in _ALLOCATING and _is_torch_function(node)


@functools.cache
def _overload_allocates(overload: Any) -> bool:
    if overload.namespace != "aten" or any(r.alias_info for r in overload._schema.returns):
        return False
    if overload._opname.startswith(("_unsafe", "unsafe")):
        return False
    composite = overload.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    return not composite or overload._opname in _ALLOCATING
