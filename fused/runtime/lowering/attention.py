"""Attention becomes one launch, which needs no copy of its heads before or after."""

from collections.abc import Mapping

import torch
from torch.fx import Graph, Node

from fused.graph.nodes.repeats import steps_of_repeat
from fused.graph.nodes.values import is_tensor, op_name, shape, value
from fused.runtime.base.roles import Role, is_written
from fused.runtime.kernels.attention import ATTENTION, SPELLED_ATTENTION
from fused.runtime.lowering.normalise import arguments, insert, substitute
from fused.runtime.lowering.products import is_cpu_float
from fused.runtime.lowering.scores import PRODUCTS, Scores, Term, keeps_matrices, read_scores
from fused.runtime.lowering.widening import before_widening
from fused.runtime.symbolic import views

aten = torch.ops.aten
_SOFTMAXES = (torch.ops.fused.softmax.default, aten.softmax.int, aten._softmax.default)


def lower_attention(graph: Graph) -> None:
    for node in graph.find_nodes(
        op="call_function", target=aten.scaled_dot_product_attention.default
    ):
        query, key, values, mask, dropout, causal, scale, _ = arguments(node).values()
        heads = (query, key, values)
        if dropout or is_written(node) or not is_cpu_float(*heads):
            continue
        if any(value(each).dim() != 4 for each in heads):
            continue
        key, values, *new = _where_they_lie(*_shared_heads(query, key, values))
        args = (query, key, values, mask, causal, scale, *new)
        substitute(node, insert(node, ATTENTION, *args, name="attention"))


def lower_spelled_attention(graph: Graph, roles: Mapping[Node, Role]) -> None:
    """Two products with a softmax between them."""
    for node in list(graph.nodes):
        if node.target not in PRODUCTS or roles.get(node) is not Role.PLANNED:
            continue
        weights, values = arguments(node).values()
        scores = None if is_written(node, values) else _scores_behind(weights)
        if scores is None or not _are_heads(scores, weights, values):
            continue
        query, transposed = arguments(scores.product).values()
        heads = None if value(query).dim() == 4 else scores.heads or 1
        if not isinstance(heads, int | None):
            continue
        key = _transpose(transposed, node)
        new: list[Node] = []
        if heads is None:
            key, values, *new = _where_they_lie(*_shared_heads(query, key, values))
        terms = (*(None, None, *scores.biases)[-2:], scores.hidden)
        masks = [term and _with_its_rank(term, node) for term in terms]
        numbers = (heads, scores.scale, scores.cap, scores.fill)
        args = (query, key, values, *masks, *numbers, *new)
        substitute(node, insert(node, SPELLED_ATTENTION, *args, name="attention"))


def _scores_behind(weights: Node) -> Scores | None:
    if len(weights.users) != 1 or is_written(weights):
        return None
    if keeps_matrices(weights):
        return _scores_behind(weights.all_input_nodes[0])
    if weights.target not in _SOFTMAXES or not is_cpu_float(weights):
        return None
    x, axis, *_ = arguments(weights).values()
    return read_scores(x) if axis in (-1, value(x).dim() - 1) else None


def _are_heads(scores: Scores, weights: Node, values: Node) -> bool:
    """Whether nothing is broadcast, and values may be as wide as keys."""
    query, transposed = arguments(scores.product).values()
    if not is_cpu_float(query, transposed, values) or shape(weights) != shape(scores.product):
        return False
    *leading, queries, keys = shape(weights)
    width, value_width = shape(query)[-1], shape(values)[-1]
    if isinstance(width, int) and isinstance(value_width, int) and width != value_width:
        return False
    wanted = [(*leading, queries, width), (*leading, width, keys), (*leading, keys, value_width)]
    return list(map(shape, (query, transposed, values))) == wanted


def _transpose(matrices: Node, before: Node) -> Node:
    if _swaps_last_axes(matrices):
        return matrices.all_input_nodes[0]
    turned = insert(before, aten.transpose.int, matrices, -2, -1)
    turned.meta["val"] = value(matrices).transpose(-2, -1)
    return turned


def _swaps_last_axes(node: Node) -> bool:
    """However it is spelled. The rule of the view is asked where each axis ends up."""
    rule = views.REORDERINGS.get(op_name(node))
    if rule is None or not isinstance(node.target, torch._ops.OpOverload):
        return False
    _, *options = arguments(node).values()
    axes = list(range(value(node).dim()))
    is_plain = len(node.all_input_nodes) == 1 and is_tensor(node.all_input_nodes[0])
    return is_plain and rule(views.Window(axes, axes), *options).shape == [
        *axes[:-2],
        *axes[:-3:-1],
    ]


def _with_its_rank(term: Term, before: Node) -> Node:
    """To the kernel, the first of three axes is batch and heads in one."""
    is_short = value(term.node).dim() == 3 < term.rank
    return insert(before, aten.unsqueeze.default, term.node, 0) if is_short else term.node


def _shared_heads(query: Node, key: Node, values: Node) -> tuple[Node, Node]:
    shared = _before_repeat(key), _before_repeat(values)
    if not (shared[0] and shared[1]) or shape(key)[1] != shape(query)[1]:
        return key, values
    return (shared[0], shared[1]) if shape(shared[0])[1] == shape(shared[1])[1] else (key, values)


def _where_they_lie(key: Node, values: Node) -> list[Node]:
    """The keys and values from before they were widened, and any rows that were joined to them."""
    keys, rows = _pieces(key), _pieces(values)
    if len(keys) != len(rows) or shape(keys[0])[2] != shape(rows[0])[2]:
        return [key, values]
    old = [keys[0], rows[0]]
    narrow = list(map(before_widening, old))
    is_alike = value(narrow[0]).dtype == value(narrow[1]).dtype and not is_written(*narrow)
    return [*(narrow if is_alike else old), *keys[1:], *rows[1:]]


def _pieces(heads: Node) -> list[Node]:
    if heads.target is aten.contiguous.default and not is_written(heads, heads.args[0]):
        return _pieces(heads.all_input_nodes[0])
    if heads.target is aten.cat.default and not is_written(heads, *heads.all_input_nodes):
        pieces, axis = arguments(heads).values()
        are_heads = all(is_cpu_float(piece) and value(piece).dim() == 4 for piece in pieces)
        if len(pieces) == 2 and axis in (2, -2) and are_heads:
            return list(pieces)
    return [heads]


def _before_repeat(heads: Node) -> Node | None:
    """What grouped-query attention repeated, if `heads` is each of its heads several times."""
    steps = steps_of_repeat(heads)
    return steps[-1] if steps and not is_written(steps[-1], heads) else None
