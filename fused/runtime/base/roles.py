"""When each node's value becomes known, and whether anything writes to it afterwards."""

from collections.abc import Mapping, Set
from enum import IntEnum
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from fused.graph.following.stores import is_strided
from fused.graph.nodes.calls import PRIVATE_WRITE
from fused.graph.nodes.effects import Effects
from fused.graph.nodes.values import UserKernel, op_name, value
from fused.runtime.base.schedule import leaves
from fused.runtime.kernels.weight_formats import FromWeights

WRITTEN = "fused_written"
# In a node's meta, the shapes of its results, in integers and sympy's expressions.
SHAPES = "fused_shapes"
READ_ONLY_THE_SHAPE = {
    *("sym_size", "sym_numel", "zeros_like", "ones_like", "full_like"),
    *("new_zeros", "new_ones", "new_full"),
}


class Role(IntEnum):
    CONSTANT = 0  # follows from the weights, and is computed when they change
    SHAPE = 1  # follows from the inputs' shapes, and is computed once for each plan
    PLANNED = 2  # follows from the data, in a layout that the shapes decide
    OPAQUE = 3  # as PLANNED, but its op may keep its operands, or look beyond them
    DYNAMIC = 4  # may differ in any way from call to call


def mark_written(graph: Graph, attributes: Mapping[Node, Any]) -> None:
    """Flag each node whose memory some op may write to, directly or through an alias."""
    # One buffer may be a view of another, and one weight may be fetched by several nodes.
    storages = {n: held.untyped_storage() for n, held in attributes.items() if is_strided(held)}
    first = {storage: node for node, storage in storages.items()}
    effects = Effects(graph, [(node, first[storage]) for node, storage in storages.items()])
    for node in graph.nodes:
        if PRIVATE_WRITE in node.meta:
            node.meta[WRITTEN] = node.args[0].meta[WRITTEN] = True
        elif effects.is_written(node):
            node.meta[WRITTEN] = True


def is_written(*nodes: object) -> bool:
    return any(isinstance(node, Node) and WRITTEN in node.meta for node in nodes)


def assign_roles(graph: Graph, fixed: Set[Node], parameters: Set[Node]) -> dict[Node, Role]:
    """`fixed` are the weights whose values may be copied, since a change would be noticed."""
    # After an op such as `unsqueeze_`, a tensor no longer has the layout that it was given.
    layouts_change = any(has_tag(node, torch.Tag.inplace_view) for node in graph.nodes)
    roles: dict[Node, Role] = {}
    from_parameters: set[Node] = set()
    for node in graph.nodes:
        sources = node.all_input_nodes
        if node.op == "get_attr":
            role = Role.CONSTANT if node in fixed and not is_written(node) else Role.PLANNED
        elif _depends_on_data(node) or (layouts_change and is_written(node, *sources)):
            role = Role.DYNAMIC
        elif node.op != "call_function":
            role = Role.SHAPE if isinstance(value(node), torch.SymInt) else Role.PLANNED
        elif not _is_understood(node):
            role = Role.OPAQUE
        elif not is_pure(node):
            role = Role.PLANNED
        else:
            known = [roles[source] for source in sources]
            if op_name(node) in READ_ONLY_THE_SHAPE:
                known[0], sources = Role.SHAPE, sources[1:]
            role = min(max(known, default=Role.CONSTANT), Role.PLANNED)
        if role <= Role.SHAPE and (node in parameters or not from_parameters.isdisjoint(sources)):
            from_parameters.add(node)
            # Every plan would keep its own large copy, of position embeddings for instance.
            role = Role.PLANNED if role is Role.SHAPE else role
        roles[node] = role
    return roles


def has_tag(node: Node, tag: torch.Tag) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and tag in node.target.tags


def _depends_on_data(node: Node) -> bool:
    symbolic = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
    return any(isinstance(v, symbolic) and free_unbacked_symbols(v) for v in leaves(value(node)))


def is_foreign(node: Node) -> bool:
    """Whether it is a user's op or a sub-graph, of which we know only the traced result."""
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target.namespace not in ("aten", "prims", "fused")
    return isinstance(node.target, torch._ops.OperatorBase | UserKernel)


def reads_storage(node: Node) -> bool:
    """Whether it can reach memory beside its operand's, or takes an absolute offset."""
    is_op = isinstance(node.target, torch._ops.OpOverload)
    return is_op and ("as_strided" in op_name(node) or "storage" in op_name(node))


def _is_understood(node: Node) -> bool:
    return not (is_foreign(node) or reads_storage(node))


def is_pure(node: Node) -> bool:
    if is_written(node) or has_tag(node, torch.Tag.nondeterministic_seeded):
        return False
    if isinstance(node.target, torch._ops.OpOverload):
        return (
            _is_understood(node)
            and not node.target._schema.is_mutable
            and op_name(node) != "_print"
        )
    if isinstance(node.target, FromWeights):
        return True
    return getattr(node.target, "__module__", None) in ("_operator", "math", "builtins", "torch")
