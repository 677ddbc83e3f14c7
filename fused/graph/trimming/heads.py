"""Grouped-query attention without the copies of its keys and values."""

import torch
from torch.fx import Graph, Node

from fused.graph.nodes.effects import Effects
from fused.graph.nodes.values import is_tensor, shape, size_key, value

aten = torch.ops.aten
_ATTENTION = aten.scaled_dot_product_attention.default
_REPEAT = (aten.reshape.default, aten.expand.default, aten.unsqueeze.default)


def share_heads(graph: Graph, effects: Effects) -> None:
    for node in graph.find_nodes(op="call_function", target=_ATTENTION):
        # Elsewhere, shared heads take torch to a kernel that is slower or less accurate.
        if not (is_tensor(node) and value(node).is_cpu and value(node).dtype == torch.float32):
            continue
        query = node.all_input_nodes[0]
        keys, values = (_steps_of_repeat(heads, query) for heads in node.args[1:3])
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


def _steps_of_repeat(heads: object, query: Node) -> list[Node]:
    """From `heads` back to the tensor each of whose heads it repeats, or nothing."""
    if not (is_tensor(heads) and value(heads).ndim == value(query).ndim == 4):
        return []
    steps = [heads]
    if heads.target is aten.repeat_interleave.self_int and heads.args[2:3] in ((1,), (-3,)):
        steps.append(heads.all_input_nodes[0])
    else:
        for target in _REPEAT:
            if steps[-1].target is not target:
                return []
            steps.append(steps[-1].all_input_nodes[0])
        _, expanded, unsqueezed, source = steps
        if unsqueezed.args[1] != 2 or shape(expanded)[:2] + shape(expanded)[3:] != shape(source):
            return []
    before, after = shape(steps[-1]), shape(heads)
    is_repeat = before[:1] + before[2:] == after[:1] + after[2:] and after[1] == shape(query)[1]
    has_dense_rows = size_key(value(steps[-1]).stride(-1)) == 1  # The fast kernel needs them.
    return steps if is_repeat and has_dense_rows else []
