"""Grouped-query attention without the copies of its keys and values."""

import torch
from torch.fx import Graph, Node

from fused.graph.nodes.effects import Effects
from fused.graph.nodes.repeats import steps_of_repeat
from fused.graph.nodes.values import is_tensor, shape, size_key, value

aten = torch.ops.aten
_ATTENTION = aten.scaled_dot_product_attention.default


def share_heads(graph: Graph, effects: Effects) -> None:
    for node in graph.find_nodes(op="call_function", target=_ATTENTION):
        # Elsewhere, shared heads take torch to a kernel that is slower or less accurate.
        if not (is_tensor(node) and value(node).is_cpu and value(node).dtype == torch.float32):
            continue
        query = node.all_input_nodes[0]
        keys, values = (_shareable(heads, query) for heads in node.args[1:3])
        if not (keys and values) or shape(keys[-1])[1] != shape(values[-1])[1]:
            continue
        steps, copying = keys + values, sorted({*keys[:-1], *values[:-1]})
        if any(map(effects.is_written, steps)) or effects.between(copying[0], node, steps):
            continue
        node.args = (query, keys[-1], values[-1], *node.args[3:])
        node.update_kwarg("enable_gqa", True)
        for step in reversed(copying):
            if not step.users:
                graph.erase_node(step)


def _shareable(heads: object, query: Node) -> list[Node]:
    """The steps that repeat `heads`, if torch's fast kernel can do without them."""
    if not (is_tensor(heads) and value(heads).ndim == value(query).ndim == 4):
        return []
    steps = steps_of_repeat(heads) if shape(heads)[1] == shape(query)[1] else []
    return steps if steps and size_key(value(steps[-1]).stride(-1)) == 1 else []
