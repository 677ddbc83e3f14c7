"""Puts a replacement into the graph, if the rest of the graph could not tell the difference."""

import operator
from collections.abc import Hashable
from contextlib import ExitStack
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, Node
from torch.utils import _pytree as pytree

from fused import torch_compat
from fused.graph.matching.patterns import Declined, Op, Replacement
from fused.graph.nodes.constants import constant, mark_constants, pin
from fused.graph.nodes.effects import Effects
from fused.graph.nodes.values import (
    dtype_name,
    example_size,
    is_tensor,
    op_name,
    shape_key,
    size_key,
    value,
)

_PROVENANCE = ("nn_module_stack", "stack_trace")
# A copy back to the old layout costs a pass over memory, which a smaller fusion does not save.
_WORTH_A_COPY = 4


class Splicer:
    def __init__(self, module: torch.fx.GraphModule) -> None:
        self._graph: Graph = module.graph
        self._effects = Effects(module.graph)
        mark_constants(module)
        # Running an op on fake tensors is slow, and a model repeats the same few calls.
        self._results: dict[Hashable, Any] = {}

    def splice(self, replacement: Replacement) -> tuple[list[Node], list[Node]]:
        """Return the ops removed and the ops added, or raise Declined and change nothing."""
        root, kept = replacement.root, replacement.kept
        operands = list(dict.fromkeys(replacement.op.operands()))
        region = _region(root, operands)
        inner = [node for node in region if _is_inner(node)]
        doomed = _doomed(region, replacement)
        position = _position(replacement, operands, doomed)
        self._check_effects(inner, operands)
        olds = [root] if kept is None else [root, kept]
        olds = olds[::-1] if replacement.is_kept_first else olds
        result = self._result(replacement.op)
        results = [result] if kept is None else result
        for old, new in zip(olds, results, strict=True):
            _check_result(value(old), new, may_copy=len(inner) >= _WORTH_A_COPY)

        added: list[Node] = []
        with self._graph.inserting_before(position):
            call = self._emit(replacement.op, root, added)
            for index, old in enumerate(olds):
                new = call
                if kept is not None:
                    new = self._add(operator.getitem, (call, index), results[index], old)
                self._take_over(old, new, added)
        for node in reversed(region):
            pin(node)
            if node in doomed:
                self._graph.erase_node(node)
        return inner, added

    def splice_region(self, region: list[Node], olds: dict[Node, int], op: Op) -> list[Node]:
        """For an op that returns a list, in which `olds` have those places. Return the ops added.

        No other node may use the region's values before its last, and none but the `olds` at all.
        """
        operands = list(dict.fromkeys(op.operands()))
        self._check_effects(region, operands)
        results = self._result(op)
        for old, index in olds.items():
            _check_result(value(old), results[index], may_copy=len(region) >= _WORTH_A_COPY)
        added: list[Node] = []
        with self._graph.inserting_before(region[-1]):
            call = self._emit(op, region[-1], added)
            for old, index in olds.items():
                added.append(self._add(operator.getitem, (call, index), results[index], old))
                self._take_over(old, added[-1], added)
        for node in reversed(region):
            pin(node)
            self._graph.erase_node(node)
        return added

    def is_pure(self, node: Node) -> bool:
        """Whether the node changes nothing that another can see."""
        return not self._effects.is_event(node)

    def _take_over(self, old: Node, new: Node, added: list[Node]) -> None:
        if not _same_layout(value(old), value(new)):
            new = self._emit(_with_layout(new, value(old)), old, added)
        new.meta["val"] = value(old)
        self._effects.join(new, old)
        old.replace_all_uses_with(new)

    def _check_effects(self, inner: list[Node], operands: list[Node]) -> None:
        event = self._effects.between(inner[0], inner[-1], inner + operands)
        if event is not None:
            raise Declined(f"{op_name(event)} runs in between, and may change what it reads")
        if len(inner) > 1 and torch.is_grad_enabled():
            event = self._effects.after(inner[-1], operands)
            if event is not None:
                raise Declined(f"{op_name(event)} later overwrites what its gradient would need")

    def _result(self, op: Op) -> Any:
        arguments = _map(op.arguments, lambda a: self._result(a) if isinstance(a, Op) else value(a))
        key = (op.target, _key(arguments))
        if key not in self._results:
            try:
                self._results[key] = _run_on_fakes(op.target, arguments)
            except (RuntimeError, TypeError, ValueError) as error:
                reason = str(error).partition("\n")[0]
                raise Declined(f"the fused op refuses these operands: {reason}") from error
        return self._results[key]

    def _emit(self, op: Op, origin: Node, added: list[Node]) -> Node:
        arguments = _map(
            op.arguments, lambda a: self._emit(a, origin, added) if isinstance(a, Op) else a
        )
        added.append(self._add(op.target, tuple(arguments), self._result(op), origin))
        return added[-1]

    def _add(self, target: Any, arguments: tuple[Any, ...], result: Any, origin: Node) -> Node:
        node = self._graph.call_function(target, arguments)
        node.meta.update({key: origin.meta[key] for key in _PROVENANCE if key in origin.meta})
        node.meta["val"] = result
        return node


def _run_on_fakes(target: Any, arguments: list[Any]) -> Any:
    """Without letting a question such as "is this size 1?" fix the size to the example's."""
    mode = next(x for x in pytree.tree_leaves(arguments) if isinstance(x, FakeTensor)).fake_mode
    with mode, torch_compat.sizes_may_be_one(), torch.no_grad(), ExitStack() as symbolic:
        if mode.shape_env:
            symbolic.enter_context(mode.shape_env.suppress_guards())
            symbolic.enter_context(torch_compat.python_kernels())
        return target(*arguments)


def _map(arguments: Any, convert: Any) -> list[Any]:
    return [
        _map(a, convert) if isinstance(a, list) else convert(a) if isinstance(a, Op | Node) else a
        for a in arguments
    ]


def _key(argument: Any) -> Hashable:
    if isinstance(argument, torch.Tensor):
        layout = shape_key(argument.shape), shape_key(argument.stride())
        return layout, argument.dtype, argument.device
    if isinstance(argument, list):
        return tuple(map(_key, argument))
    if isinstance(argument, torch.SymInt):
        return size_key(argument)
    # A scale or an eps has no bearing on the result's shape.
    return float if isinstance(argument, float | torch.SymFloat) else argument


def _is_inner(node: Node) -> bool:
    """Constants and sizes may be shared with the rest of the graph. Other values may not."""
    return constant(node) is None and isinstance(value(node), torch.Tensor | tuple | list)


def _region(root: Node, operands: list[Node]) -> list[Node]:
    """The calls from the operands up to the root, in running order."""
    found, pending = {root}, [root]
    while pending:
        node = pending.pop()
        for source in node.all_input_nodes:
            if source in found or source in operands or not source.op.startswith("call"):
                continue
            if _is_inner(node) or not _is_inner(source):
                found.add(source)
                pending.append(source)
    return sorted(found)


def _doomed(region: list[Node], replacement: Replacement) -> set[Node]:
    doomed: set[Node] = set()
    for node in reversed(region):
        replaced = node is replacement.root or node is replacement.kept
        other = None if replaced else next((u for u in node.users if u not in doomed), None)
        if other is None:
            doomed.add(node)
        elif _is_inner(node):
            use = "returned" if other.op == "output" else f"used by {op_name(other)}"
            raise Declined(f"the result of {op_name(node)} is also {use}")
    return doomed


def _position(replacement: Replacement, operands: list[Node], doomed: set[Node]) -> Node:
    """The node that the replacement goes before: the root, or an earlier user of the kept value."""
    users = replacement.kept.users.keys() - doomed if replacement.kept else set()
    position = min([replacement.root, *users])
    if any(operand >= position for operand in operands):
        raise Declined(f"{op_name(position)} needs the sum before the other operands exist")
    return position


def _check_result(old: torch.Tensor, new: torch.Tensor, may_copy: bool) -> None:
    if new.dtype != old.dtype:
        raise Declined(
            f"the result is {dtype_name(old.dtype)}, and fused it would be {dtype_name(new.dtype)}"
        )
    if list(map(example_size, new.shape)) != list(map(example_size, old.shape)):
        raise Declined("an operand broadcasts the result to a wider shape")
    if not (may_copy or _same_layout(old, new)):
        raise Declined("the fused op would lay its result out differently in memory")


def _same_layout(old: torch.Tensor, new: torch.Tensor) -> bool:
    """Later code may `view` the result, which works only with the strides it was captured with."""
    if any(example_size(size) == 0 for size in old.shape):
        return True
    for size, before, after in zip(old.shape, old.stride(), new.stride(), strict=True):
        if size_key(size) != 1 and size_key(before) != size_key(after):
            # The same stride can be two expressions: s and Max(1, s).
            example = example_size(before)
            if example is None or example != example_size(after):
                return False
    return True


def _with_layout(node: Node, like: torch.Tensor) -> Op:
    assert is_tensor(node)
    order = sorted(range(like.ndim), key=lambda axis: -(example_size(like.stride()[axis]) or 0))
    aten = torch.ops.aten
    packed = Op(aten.contiguous.default, Op(aten.permute.default, node, order))
    return Op(aten.permute.default, packed, [order.index(axis) for axis in range(like.ndim)])
