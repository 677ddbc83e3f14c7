"""Views that equal their base: export spells out a slice for each `:`, for instance."""

import torch
from torch.fx import Graph, Node

from fused.graph.nodes.effects import Effects, allocates
from fused.graph.nodes.values import is_tensor, shape

aten = torch.ops.aten
_RESIZING = (aten.view.default, aten.reshape.default, aten.expand.default)
_VIEWS = (*_RESIZING, aten.slice.Tensor, aten.unsqueeze.default, aten.transpose.int)
_WHOLE = (0, 2**63 - 1)


def drop_idle_views(graph: Graph, effects: Effects) -> None:
    for node in list(graph.nodes):
        if not _is_idle(node) or effects.is_written(node):
            continue
        # Any other user might hand the base itself to the caller.
        if all(user.target in _VIEWS or allocates(user) for user in node.users):
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)


def _is_idle(node: Node) -> bool:
    if node.target is aten.slice.Tensor:
        return not node.kwargs and node.args[2:] == _WHOLE
    if node.target not in _RESIZING:
        return False
    base = node.args[0]
    return is_tensor(base) and is_tensor(node) and shape(node) == shape(base)
