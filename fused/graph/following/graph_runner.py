"""Runs the graph that `fuse` returned, with as few checks as are safe for the call."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.compiler import is_compiling
from torch.fx import Graph, GraphModule, Node
from torch.utils import _pytree as pytree

from fused import torch_compat
from fused.dispatching.op import OPS, Op
from fused.formula import dispatch
from fused.graph.tracing.guards import GUARD, aliases_in, autocast_state, guard_of

# Beside a larger graph's ops the checks cost nothing, and a second copy of its code is not free.
_MOST_NODES_TO_STRIP = 200


class _Passed(NamedTuple):
    """A call that the guard let through, and the graph's code at that time."""

    is_alike: Callable[..., bool]
    aliases: tuple[int, ...]
    forward: object
    bare: Callable[..., Any]


class GraphRunner:
    """It has the hooks that check and copy the inputs, which the model itself must not get."""

    def __init__(self, module: GraphModule) -> None:
        self._module, self._guard = module, guard_of(module)
        self._hooks = list(module._forward_pre_hooks.values())
        self._count = len(module.graph.find_nodes(op="placeholder"))
        self._is_flat = module._in_spec == pytree.tree_structure(((0,) * self._count, {}))
        if self._is_flat:  # Export's hook tidies up after modules that were inputs.
            module._forward_hooks.clear()
        self._weights = [weight for weight, _ in self._guard.weights]
        self._may_repeat = (
            len(module.graph.nodes) <= _MOST_NODES_TO_STRIP
            and not self._guard.lost_backward
            and all(weight.layout is torch.strided for weight in self._weights)
        )
        self._last: _Passed | None = None

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module, forward, last = self._module, type(self._module).forward, self._last
        is_flat = self._is_flat and not kwargs and len(args) == self._count
        last = last if last and last.forward is forward else None
        if (
            is_flat
            and last
            and last.is_alike(*args, *self._weights)
            and (len(args) == 1 or aliases_in(args) == last.aliases)
            and self._has_the_same_autocast()
            and not is_compiling()
        ):
            return last.bare(*args)
        if not (is_flat and all(map(_is_packed, args))):
            for hook in self._hooks:
                args, kwargs = hook(module, args, kwargs) or (args, kwargs)
            return forward(module, *args, **kwargs)
        if not self._may_repeat or is_compiling():
            return forward(module, *args)
        bare = last.bare if last else _without_checks(module)
        is_alike = torch_compat.layout_check(*args, *self._weights)
        passed = _Passed(is_alike, aliases_in(args), forward, bare)
        result = forward(module, *args)
        self._last = passed
        return result

    def _has_the_same_autocast(self) -> bool:
        if torch_compat.is_any_autocast_enabled():
            return autocast_state() == self._guard.autocast
        return not self._guard.autocast


def _is_packed(given: object) -> bool:
    return type(given) is torch.Tensor and given.layout is torch.strided and given.is_contiguous()


def _without_checks(module: GraphModule) -> Callable[..., Any]:
    """The graph as a function of flat inputs. It looks up each weight, but not by attribute."""
    graph, weights = Graph(), dict[Node, Node]()
    places: list[tuple[Mapping[str, Any], str]] = []
    for node in module.graph.find_nodes(op="get_attr"):
        path, _, key = str(node.target).rpartition(".")
        owner = module.get_submodule(path)
        if store := next((s for s in (owner._parameters, owner._buffers) if key in s), None):
            weights[node] = graph.placeholder(f"weight_{len(places)}")
            places.append((store, key))
    outputs = graph.graph_copy(module.graph, weights)
    for node in graph.find_nodes(op="call_module", target=GUARD):
        graph.erase_node(node)
    graph.output(outputs)
    for node in list(graph.nodes):
        if isinstance(node.target, torch._ops.OpOverload):
            node.target = _Direct(_direct_call(node, node.target))
    code = graph.python_code("self")
    names = {k: held.call if type(held) is _Direct else held for k, held in code.globals.items()}
    exec(code.src, names)
    forward, spec = names["forward"], module._out_spec
    assert isinstance(spec, pytree.TreeSpec)
    unflatten = operator.itemgetter(0) if spec.is_leaf() else spec.unflatten
    return lambda *args: unflatten(forward(module, *[store[key] for store, key in places], *args))


class _Direct:
    """Stands in the graph for a callable that FX could not name."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self.call, self.__name__ = call, "op"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)


def _direct_call(node: Node, target: Any) -> Any:
    """The quickest way to the node's op, for which it may change the node's arguments and users.

    Ours go to the dispatcher by themselves if they must.
    """
    if target is dispatch.FORWARD.overload:
        op, node.args = dispatch.FORWARD.resolve(*node.args)
        for part in list(node.users) if op.returns == 1 else ():
            part.replace_all_uses_with(node)
            node.graph.erase_node(part)
        return op.__call__
    if (
        target.namespace == "fused"
        and isinstance(own := OPS.get(target._opname), Op)
        and not node.kwargs
    ):
        node.args = own.with_defaults(node.args)
        return own.__call__
    return target._op
