"""Computes the nodes that follow from the weights alone, packing included."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from fused.graph.following.stores import is_strided
from fused.runtime.base.roles import Role
from fused.runtime.base.schedule import leaves
from fused.runtime.kernels.weight_formats import FromWeights
from fused.runtime.lowering.pipeline import Lowered
from fused.runtime.memory import arena
from fused.runtime.memory.planner import ALIGNMENT


@dataclass(frozen=True)
class Constants:
    values: dict[Node, Any]
    packed: list[torch.Tensor]
    folded_bytes: int


def copied_weights(lowered: Lowered) -> set[Node]:
    """The weights whose values end up in a constant or in a plan. Others are read in place."""
    folded = (user for user, role in lowered.roles.items() if role <= Role.SHAPE)
    sources = {source for user in folded for source in user.all_input_nodes}
    return {
        node
        for node in lowered.attributes
        if node in sources and lowered.roles[node] is Role.CONSTANT
    }


# By how they follow from which weights, so that all the captures of a model share one copy.
_PACKED: WeakValueDictionary[Hashable, torch.Tensor] = WeakValueDictionary()


def evaluate(
    lowered: Lowered, weights: Mapping[Node, Any], fingerprint: Callable[[Node], Hashable]
) -> Constants:
    nodes = [n for n, role in lowered.roles.items() if role is Role.CONSTANT and n not in weights]

    @functools.cache
    def recipe(node: Node) -> Hashable:
        if node in weights:
            return fingerprint(node)
        arguments = map_arg((node.args, node.kwargs), lambda n: f"#{node.all_input_nodes.index(n)}")
        return node.target, repr(arguments), *map(recipe, node.all_input_nodes)

    recipes = {node: recipe(node) for node in nodes if isinstance(node.target, FromWeights)}
    packed = {node: found for node in recipes if (found := _PACKED.get(recipes[node])) is not None}
    places = _places({n: n.target for n in recipes if n not in packed})  # type: ignore[misc]

    values = dict(weights)
    uses = Counter[Node]()
    for node in nodes:
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        if node in places:
            kwargs = {"out": places[node]}
        assert callable(node.target)
        values[node] = packed[node] if node in packed else node.target(*args, **kwargs)
        if node in places:
            packed[node] = _PACKED[recipes[node]] = values[node]
        uses.update(node.all_input_nodes)
        for source in node.all_input_nodes:
            if uses[source] == len(source.users):
                del values[source]
    folded = storage_bytes(list(values.values()), [*packed.values(), *weights.values()])
    return Constants(values, list(packed.values()), folded)


def _places(packings: Mapping[Node, FromWeights]) -> dict[Node, torch.Tensor]:
    """One slab in running order, so that fetching past the end of a weight fetches the next."""
    sizes = [math.prod(each.shape) * each.dtype.itemsize for each in packings.values()]
    starts = [0, *accumulate(size + -size % ALIGNMENT for size in sizes)]
    slab = arena.allocate(starts[-1], torch.device("cpu"))
    return {
        node: slab[start : start + size].view(packing.dtype).view(packing.shape)
        for (node, packing), start, size in zip(packings.items(), starts, sizes, strict=False)
    }


def storage_bytes(held: Any, shared: Any) -> int:
    """The memory of the tensors in `held` that is not also that of a tensor in `shared`."""
    own, others = (
        {t.untyped_storage() for t in leaves(nested) if is_strided(t)} for nested in (held, shared)
    )
    return sum(storage.nbytes() for storage in own - others)
