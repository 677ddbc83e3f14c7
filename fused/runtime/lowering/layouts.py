"""Our kernels lay out their results as suits them. This hides that from whatever could tell."""

import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fused.formula.dispatch import FORWARD
from fused.graph.nodes.effects import allocates
from fused.graph.nodes.values import example_of, example_size, is_tensor, op_name, value
from fused.launch.kernel_op import KernelOp
from fused.launch.layout import dense_strides
from fused.runtime.base.roles import WRITTEN, is_foreign, is_written, reads_storage
from fused.runtime.lowering.normalise import insert

aten = torch.ops.aten
# In a node's meta: its result must lie in memory as it did when it was traced.
KEEPS_LAYOUT = "fused_keeps_layout"
# Each of these is a view in some layouts and a copy in others.
_MAYBE_VIEWS = ("view", "view_as", "reshape", "reshape_as", "flatten", "ravel", "contiguous")
_VIEW_TO_RESHAPE = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.view_as.default: aten.reshape_as.default,
}
_NEED_THEIR_LAYOUT = (aten.view.dtype, aten.view_as_complex.default, aten.sym_stride.int)


def mark_kept_layouts(graph: Graph) -> None:
    """Flag the tensors whose memory is seen, perhaps through views, by an op that minds strides."""
    seen = {source for node in graph.nodes if _minds_strides(node) for source in _sources(node)}
    for node in reversed(graph.nodes):
        if node not in seen or node.op != "call_function":
            continue
        maker: Any = node.args[0] if node.target is operator.getitem else node
        if not allocates(node):
            seen.update(_sources(node))
        # A copy of what may be a view would not get the writes to its source.
        if allocates(maker) or not (_declares_a_view(maker) or is_written(node)):
            node.meta[KEEPS_LAYOUT] = True


def _sources(node: Node) -> Iterator[Node]:
    return (n for n in node.all_input_nodes if isinstance(value(n), torch.Tensor | list | tuple))


def _minds_strides(node: Node) -> bool:
    aliasing_matters = op_name(node) in _MAYBE_VIEWS and is_written(node)
    is_low_level = node.target in _NEED_THEIR_LAYOUT or reads_storage(node)
    return is_foreign(node) or aliasing_matters or is_low_level


def _declares_a_view(node: Node) -> bool:
    is_op = isinstance(node.target, torch._ops.OpOverload)
    return is_op and any(result.alias_info for result in node.target._schema.returns)  # type: ignore[union-attr]


def hide_new_layouts(graph: Graph) -> None:
    """Views may now have to copy, flagged tensors get their layouts, and so do dense outputs."""
    downstream: set[Node] = set()
    for node in list(graph.nodes):
        if isinstance(node.target, KernelOp) or not downstream.isdisjoint(node.all_input_nodes):
            downstream.add(node)
            node.target = _VIEW_TO_RESHAPE.get(node.target, node.target)
            if KEEPS_LAYOUT in node.meta and is_tensor(node):
                downstream.add(_restore_layout(node))
    output = graph.output_node()
    for node in output.all_input_nodes:
        is_open = node in downstream and is_tensor(node) and not is_written(node)
        if is_open and _was_contiguous(node):
            dense = insert(output, aten.contiguous.default, node)
            dense.meta["val"] = value(node)
            output.replace_input_with(node, dense)


def _restore_layout(node: Node) -> Node:
    """What its users now read. That is a view, and so no step, if the layout has not changed."""
    traced, users, place = value(node), list(node.users), node.next
    shape, strides = ([_typical(n) for n in sizes] for sizes in (traced.shape, traced.stride()))
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    if not _lie_alike(shape, strides, dense_strides(shape, order)):
        return node

    def then(source: Node, result: torch.Tensor, target: Any, *args: Any) -> Node:
        new = insert(place, target, source, *args)
        new.meta = {"val": result} | ({WRITTEN: True} if is_written(node) else {})
        return new

    turned = traced.permute(order)
    dense = then(then(node, turned, aten.permute.default, order), turned, aten.contiguous.default)
    restored = then(dense, traced, aten.permute.default, list(map(order.index, sorted(order))))
    for user in users:
        user.replace_input_with(node, restored)
    return restored


def foresee_layouts(graph: Graph) -> Callable[[Node], Any]:
    """As `example_of`, but with the layouts that our kernels will leave.

    It only says what to build ahead, so where it cannot tell, it takes the traced ones.
    """
    changed: dict[Node, Any] = {}

    def layout_of(node: Node) -> Any:
        return changed[node] if node in changed else example_of(node)

    for node in graph.nodes:
        is_new = value(node) is None or isinstance(node.target, KernelOp)
        if node.op == "call_function" and (is_new or changed.keys() & node.all_input_nodes):
            with suppress(Exception):
                result = _without_elements(
                    node.target, *map_arg((node.args, node.kwargs), layout_of)
                )
                if not is_tensor(node) or result.stride() != example_of(node).stride():
                    changed[node] = result
    return layout_of


def _without_elements(op: Any, args: Any, kwargs: Any) -> Any:
    if gives_a_list := op is FORWARD.overload:
        op, args = FORWARD.resolve(*args)
    if isinstance(op, KernelOp):
        results = [output.allocate(torch.device("meta")) for output in op.outputs(*args) if output]
        return results if gives_a_list or results[1:] else results[0]
    if op is not operator.getitem and getattr(op, "namespace", None) != "aten":
        raise NotImplementedError
    return op(*args, **kwargs)


def _typical(size: int | torch.SymInt) -> int:
    """As in the example, but with no free size below 2, where strides would tie."""
    if isinstance(size, int):
        return size
    expression, known = size.node.expr, size.node.shape_env.backed_var_to_val
    return int(expression.subs({s: max(known.get(s, 2), 2) for s in expression.free_symbols}))


def _was_contiguous(node: Node) -> bool:
    shape = [example_size(size) or 1 for size in value(node).shape]
    return _lie_alike(shape, map(example_size, value(node).stride()), dense_strides(shape))


def _lie_alike(shape: Any, strides: Any, others: Any) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(shape, strides, others, strict=True))
