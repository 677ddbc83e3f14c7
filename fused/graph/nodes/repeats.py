"""Recognises the copies that grouped-query attention makes of its keys and values."""

import torch
from torch.fx import Node

from fused.graph.nodes.values import is_tensor, shape

aten = torch.ops.aten
_REPEAT = (aten.reshape.default, aten.expand.default, aten.unsqueeze.default)


def steps_of_repeat(heads: Node) -> list[Node]:
    """From `heads` back to the tensor each of whose heads it repeats, or nothing."""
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
    if not is_tensor(steps[-1]):
        return []
    before, after = shape(steps[-1]), shape(heads)
    return steps if before[:1] + before[2:] == after[:1] + after[2:] else []
