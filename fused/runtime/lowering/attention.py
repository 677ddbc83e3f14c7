"""Attention becomes one launch, which needs no copy of its heads before or after."""

import torch
from torch.fx import Graph, Node

from fused.graph.nodes import is_tensor, shape, value
from fused.runtime.kernels.attention import ATTENTION
from fused.runtime.lowering.normalise import arguments, insert, substitute
from fused.runtime.lowering.products import is_cpu_float
from fused.runtime.roles import is_written

aten = torch.ops.aten


def lower_attention(graph: Graph) -> None:
    for node in graph.find_nodes(
        op="call_function", target=aten.scaled_dot_product_attention.default
    ):
        query, key, values, mask, dropout, causal, scale, _ = arguments(node).values()
        heads = (query, key, values)
        if dropout or not is_cpu_float(*heads) or any(value(h).dim() != 4 for h in heads):
            continue
        shared = _before_repeat(key), _before_repeat(values)
        if shared[0] and shared[1] and shape(key)[1] == shape(query)[1]:
            key, values = shared
        args = (query, key, values, mask, causal, scale)
        substitute(node, insert(node, ATTENTION, *args, name="attention"))


def _before_repeat(heads: Node) -> Node | None:
    """What grouped-query attention repeated, if `heads` is each of its heads several times."""
    source = heads
    if heads.target is aten.repeat_interleave.self_int and arguments(heads)["dim"] in (1, -3):
        source = heads.all_input_nodes[0]
    else:
        chain = []
        for target in (aten.reshape.default, aten.expand.default, aten.unsqueeze.default):
            if source.target is not target:
                return None
            chain.append(source)
            source = source.all_input_nodes[0]
        _, expanded, unsqueezed = chain
        if unsqueezed.args[1] != 2 or shape(expanded)[:2] + shape(expanded)[3:] != shape(source):
            return None
    if not is_tensor(source) or is_written(source, heads):
        return None
    before, after = shape(source), shape(heads)
    return source if before[:1] + before[2:] == after[:1] + after[2:] else None
