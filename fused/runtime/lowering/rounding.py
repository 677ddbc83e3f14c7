"""Moves the rounding of a layer's input into the step that makes that input."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from fused.dispatching.op import OPS
from fused.graph.nodes.values import is_tensor, op_name, shape_key, value
from fused.ops.norm import NormOp
from fused.runtime.base.roles import Role, is_written
from fused.runtime.kernels.rounding import NORM_AND_ROUND, ROUND, row_bytes
from fused.runtime.lowering.normalise import RESHAPES, arguments, insert, substitute

aten = torch.ops.aten


def fuse_rounding(graph: Graph, roles: Mapping[Node, Role]) -> None:
    for node in graph.find_nodes(op="call_function", target=ROUND):
        x: Any = node.args[0]
        balance, views = node.args[2], []
        while _keeps_rows(x):
            views.append(x)
            x = x.args[0]
        maker = x.args[0] if x.target is operator.getitem and x.args[1] == 0 else x
        if roles.get(maker) is not Role.PLANNED or not _is_plain(maker) or is_written(x, *views):
            continue
        is_only_rounded = all(len(each.users) == 1 for each in (x, *views))
        depth = int(value(x).shape[-1])
        rounded = _in_a_norm(maker, balance) or (is_only_rounded and _in_a_gate(maker, balance))
        if not rounded:
            continue
        if views:
            size = row_bytes(depth, balance and balance.target.layers)
            rounded = insert(node, aten.reshape.default, rounded, [*views[0].args[1][:-1], size])
            traced = value(views[0])
            rounded.meta["val"] = traced.new_empty((*traced.shape[:-1], size), dtype=torch.uint8)
        node.replace_all_uses_with(rounded)
        graph.erase_node(node)


def _keeps_rows(node: Node) -> bool:
    if node.target not in RESHAPES or not is_tensor(source := node.all_input_nodes[0]):
        return False
    return shape_key(value(node).shape[-1:]) == shape_key(value(source).shape[-1:])


def _is_plain(node: Node) -> bool:
    """Whether it is an op of ours on float32 tensors, which nothing writes to."""
    sources = node.all_input_nodes
    return (
        getattr(node.target, "namespace", None) == "fused"
        and not is_written(node, *sources, *node.users)
        and all(is_tensor(source) and value(source).dtype == torch.float32 for source in sources)
    )


def _in_a_gate(node: Node, balance: Any) -> Node | None:
    if node.target is not torch.ops.fused.silu_mul.default:
        return None
    gate, up = arguments(node).values()
    is_alike = shape_key(value(gate).shape) == shape_key(value(up).shape)
    return insert(node, ROUND, up, gate, balance, name="round") if is_alike else None


def _in_a_norm(node: Node, balance: Any) -> Node | None:
    op = OPS[op_name(node).removeprefix("fused.")]
    if not isinstance(op, NormOp) or len((norm := op.as_norm(*arguments(node).values())).shape) > 1:
        return None
    both = insert(node, NORM_AND_ROUND, balance, op.returns_sum, *norm, name="norm_and_round")
    both.meta = {key: held for key, held in node.meta.items() if key == "nn_module_stack"}
    rounded = insert(node, operator.getitem, both, 0)
    if not op.returns_sum:
        substitute(node, insert(node, operator.getitem, both, 1))
        return rounded
    for user in list(node.users):
        user.args = both, 1 + user.args[1]  # type: ignore[operator]
    node.graph.erase_node(node)
    return rounded
