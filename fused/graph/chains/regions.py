"""Which nodes go into one kernel. A chain grows backwards from its last node."""

import heapq
import math
import operator
from collections.abc import Callable, Set
from dataclasses import dataclass

import torch
from torch.fx import Node

from fused.formula.expressions import size_of
from fused.graph.chains.replay import JOINS, REDUCTIONS, SPLITS, VIEWS, Replayer, kind_of
from fused.graph.nodes.values import is_tensor, shape, value

_MOST_MEMBERS, _MOST_OPERANDS = 64, 8
# A part of a row may be this much smaller than the whole. Less is a weight or the like.
_SLICED_BY = 8
_LEAST_FOR_A_PAIR = 4096
_CHEAP = frozenset(["add", "sub", "rsub", "mul", "neg", "cast"])


@dataclass(frozen=True)
class Region:
    members: list[Node]  # in running order; the last is a result
    operands: list[Node]
    results: list[Node]
    elements: int  # in its largest tensor, if a free size counts as thousands

    @property
    def pays(self) -> bool:
        """A launch costs what two small ops of torch's do, so a pair must save work on memory."""
        passes = sum(not is_view(node) and not _is_of_masks(node) for node in self.members)
        passes -= sum(map(_is_copied, self.operands))
        return passes > 2 or (passes == 2 and self.elements > _LEAST_FOR_A_PAIR)


def is_view(node: Node) -> bool:
    return node.target is operator.getitem or kind_of(node) in VIEWS | SPLITS


def _is_of_masks(node: Node) -> bool:
    """torch takes four times as many elements of a mask at once as a formula does."""
    tensors = (value(each) for each in (node, *node.all_input_nodes) if is_tensor(each))
    return all(x.dtype == torch.bool for x in tensors)


def _is_copied(operand: Node) -> bool:
    """A formula reads only rows without gaps, where torch reads any."""
    strides = value(operand).stride()
    return bool(strides) and not any(isinstance(step, int) and step <= 1 for step in strides)


class Grower:
    def __init__(
        self, replayer: Replayer, may_join: Callable[[Node], bool], trained: Set[Node]
    ) -> None:
        self._replayer, self._may_join, self._trained = replayer, may_join, trained
        self._statistics: dict[Node, bool] = {}

    def can_join(self, node: Node) -> bool:
        return self._may_join(node) and self._replayer.can_join(node)

    def grow(self, root: Node, leaves_out: frozenset[str]) -> Region:
        members, results, elements = {root}, {root}, self._largest(root)
        # Latest first, so that a node's users have all been decided when it is.
        pending, seen = [_Latest(node) for node in root.all_input_nodes], {root}
        heapq.heapify(pending)
        while pending and len(members) < _MOST_MEMBERS:
            node = heapq.heappop(pending).node
            if node in seen:
                continue
            seen.add(node)
            others = node.users.keys() - members
            if not self.can_join(node) or kind_of(node) in leaves_out:
                continue
            if others and (is_view(node) or min(others) < root):
                continue
            # All results of one op require gradients if any does.
            if others and (node in self._trained) != (root in self._trained):
                continue
            is_large = _SLICED_BY * self._largest(node) >= elements or self._is_statistic(node)
            if not is_large and (others or not _costs_little(node)):
                continue
            if len(_operands(members | {node})) > _MOST_OPERANDS:
                continue
            members.add(node)
            results |= {node} if others else set()
            elements = max(elements, self._largest(node))
            for source in node.all_input_nodes:
                heapq.heappush(pending, _Latest(source))
        # One part of a split can be taken only together with the split.
        members -= {m for m in members if _is_part(m) and m.all_input_nodes[0] not in members}
        return Region(sorted(members), sorted(_operands(members)), sorted(results), elements)

    def _largest(self, node: Node) -> int:
        """The most elements that it or an operand has."""
        tensors = (value(each) for each in (node, *node.all_input_nodes) if is_tensor(each))
        return max(math.prod(map(size_of, self._replayer.shape(x))) for x in tensors)

    def _is_statistic(self, node: Node, depth: int = 8) -> bool:
        """Whether it follows from a reduction, and so has one value for each row."""
        if node not in self._statistics:
            self._statistics[node] = self.can_join(node) and (
                kind_of(node) in REDUCTIONS
                or (
                    depth > 0
                    and any(self._is_statistic(s, depth - 1) for s in node.all_input_nodes)
                )
            )
        return self._statistics[node]


# What to leave out, in turn, until a region is one launch.
ATTEMPTS = (frozenset[str](), REDUCTIONS, REDUCTIONS | JOINS | SPLITS | VIEWS | {"getitem", "glu"})


@dataclass(frozen=True)
class _Latest:
    node: Node

    def __lt__(self, other: "_Latest") -> bool:
        return self.node > other.node


def _costs_little(node: Node) -> bool:
    """Even if its small result is computed anew wherever it is broadcast to."""
    is_once_a_row = is_tensor(node) and shape(node)[-1:] in ((), (1,))
    return is_view(node) or kind_of(node) in _CHEAP or is_once_a_row


def _is_part(node: Node) -> bool:
    return node.target is operator.getitem and not is_tensor(node.args[0])


def _operands(members: set[Node]) -> set[Node]:
    return {source for node in members for source in node.all_input_nodes} - members
