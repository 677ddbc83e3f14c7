"""Lays a template over the part of a graph that ends at one node."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node

from fused.graph.matching.polynomial import EXACT
from fused.graph.nodes.constants import constant
from fused.graph.nodes.values import dtype_name, is_tensor, op_name, value
from fused.graph.replacing.readings import (
    call_of,
    groupings_of,
    idle_chain,
    is_computed,
    past_idle_ops,
)
from fused.graph.replacing.templates import Template

_AXES = ("dim", "dims", "dim0", "dim1")
_MOST_STEPS = 20_000  # Sums and products match in any order, which could take for ever.
Pairs = Iterable[tuple[Any, Any]]


@dataclass(frozen=True)
class Match:
    nodes: dict[Node, Any] = field(default_factory=dict)  # the template's -> the model's
    # Each plain value of the template, with what the model has in its place.
    plain: tuple[tuple[Any, Any], ...] = ()


class Matcher:
    """It goes by the ops alone, and notes the plain values."""

    def __init__(self, template: Template) -> None:
        self._template, self._steps = template, 0

    def matches(self, root: Node, known: Match) -> Iterator[Match]:
        self._steps = 0
        if past_idle_ops(root) is root:
            yield from self._match(self._template.root, root, known)

    def _match(self, ours: Any, theirs: Any, known: Match) -> Iterator[Match]:
        self._steps += 1
        ours = past_idle_ops(ours)
        if self._steps > _MOST_STEPS:
            return
        if isinstance(ours, Node) and ours.op == "placeholder":
            if ours not in known.nodes:
                yield replace(known, nodes=known.nodes | {ours: theirs})
            elif known.nodes[ours] in idle_chain(theirs):
                yield known
        elif is_computed(ours):
            if is_computed(theirs):
                yield from self._match_nodes(ours, past_idle_ops(theirs), known)
        elif isinstance(ours, list | tuple) and any(map(is_computed, ours)):
            if isinstance(theirs, list | tuple) and len(ours) == len(theirs):
                yield from self._match_all(zip(ours, theirs, strict=True), known)
        else:
            yield from self._match_plain(ours, theirs, known)

    def _match_plain(self, ours: Any, theirs: Any, known: Match) -> Iterator[Match]:
        if not is_computed(theirs) or any(is_same(ours, each) for each in self._template.values):
            pairs = [(ours, theirs)]
            if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
                pairs += zip(ours, theirs, strict=False)
            yield replace(known, plain=(*known.plain, *pairs))

    def _match_all(self, pairs: Pairs, known: Match) -> Iterator[Match]:
        if not (pending := list(pairs)):
            yield known
            return
        for match in self._match(*pending[0], known):
            yield from self._match_all(pending[1:], match)

    def _match_nodes(self, ours: Node, theirs: Node, known: Match) -> Iterator[Match]:
        if known.nodes.get(ours) is theirs:
            yield known
            return
        known = replace(known, nodes=known.nodes | {ours: theirs})
        groupings = groupings_of(ours)
        others = groupings_of(theirs) if groupings else []
        for own, other in itertools.product(groupings[:1] + groupings[1:][-1:], others):
            if own.name == other.name and len(own.terms) == len(other.terms):
                for terms in dict.fromkeys(itertools.permutations(other.terms)):
                    yield from self._match_all(zip(own.terms, terms, strict=True), known)
        call, other_call = call_of(ours), call_of(theirs)
        if call and other_call and call.name == other_call.name:
            is_new = not others or call.name not in ("add", "mul")
            if is_new and call.arguments.keys() == other_call.arguments.keys():
                pairs = (
                    self._pair(name, call[name], other_call[name], ours) for name in call.arguments
                )
                yield from self._match_all(pairs, known)

    def _pair(self, name: str, ours: Any, theirs: Any, node: Node) -> tuple[Any, Any]:
        return ours, theirs


class ExactMatcher(Matcher):
    """Values, shapes and dtypes must agree too. `concrete` gives a free size a value."""

    def __init__(self, template: Template, concrete: Callable[[Any], Any]) -> None:
        super().__init__(template)
        self._concrete = concrete
        self.difference = ""  # the first that was met

    def _match_plain(self, ours: Any, theirs: Any, known: Match) -> Iterator[Match]:
        if is_computed(theirs):
            return
        ours, theirs = self._plain(ours), self._plain(theirs)
        if is_same(ours, theirs):
            yield known
        else:
            self._differs(repr(theirs), repr(ours))

    def _match_nodes(self, ours: Node, theirs: Node, known: Match) -> Iterator[Match]:
        for match in super()._match_nodes(ours, theirs, known):
            mine, other = self._kind(ours), self._kind(theirs)
            if mine != other:
                self._differs(f"{other} from {op_name(theirs)}", mine)
                return
            yield match

    def _pair(self, name: str, ours: Any, theirs: Any, node: Node) -> tuple[Any, Any]:
        """An axis may be counted from either end."""
        if name not in _AXES:
            return ours, theirs
        rank = max(
            (value(n).ndim for n in (node, *node.all_input_nodes) if is_tensor(n)), default=1
        )

        def from_the_start(axes: Any) -> Any:
            if isinstance(axes, list | tuple):
                return list(map(from_the_start, axes))
            return axes % max(rank, 1) if type(axes) is int else axes

        return from_the_start(ours), from_the_start(theirs)

    def _plain(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return list(map(self._plain, argument))
        if not isinstance(argument, Node):
            return argument
        number = constant(argument) if is_tensor(argument) else None
        return self._concrete(value(argument)) if number is None else number

    def _kind(self, node: Node) -> str:
        if not isinstance(result := value(node), torch.Tensor):
            return ""
        # Any other op's shape follows from its arguments, and tracing may have fixed a size in it.
        is_reshape = (call := call_of(node)) is not None and call.name == "reshape"
        shape = list(map(self._concrete, result.shape)) if is_reshape else ""
        return f"{dtype_name(result.dtype)}{shape}"

    def _differs(self, theirs: str, ours: str) -> None:
        self.difference = (
            self.difference or f"the model has {theirs} where the reference has {ours}"
        )


def is_same(first: Any, second: Any) -> bool:
    """Of plain values. A float may have been through float32."""
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(is_same, first, second))
    if {type(first), type(second)} in ({float}, {int, float}):
        return math.isclose(first, second, rel_tol=EXACT)
    return type(first) is type(second) and bool(first == second)
