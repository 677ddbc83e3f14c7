"""Runs the graph that `fuse` returned, with its checks or once a call has passed them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from fused.graph.following import signs
from fused.graph.following.bare_graphs import bare_function, flattening, is_plain
from fused.graph.following.signs import Signs
from fused.graph.tracing.guards import autocast_state, guard_of, packs_inputs


class _Bare(NamedTuple):
    forward: object  # the module's code, of which it was made
    function: Callable[..., Any]
    by_packing: dict[tuple[bool, ...], Callable[..., Any]]


class GraphRunner:
    """It has the hooks that check and copy the inputs, which the model itself must not get."""

    def __init__(self, module: GraphModule) -> None:
        self._module, self._guard = module, guard_of(module)
        self._hooks, self._packs = list(module._forward_pre_hooks.values()), packs_inputs(module)
        assert isinstance(module._in_spec, pytree.TreeSpec)
        self._spec = module._in_spec
        self._is_plain = is_plain(self._spec)
        self._bare: _Bare | None = None

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for hook in self._hooks:
            args, kwargs = hook(self._module, args, kwargs) or (args, kwargs)
        return self.code(self._module, *args, **kwargs)

    @property
    def code(self) -> Callable[..., Any]:
        return type(self._module).forward

    def pass_guard(self, args: Any, kwargs: Any) -> tuple[Callable[..., Any], Signs] | None:
        """What runs calls that have this one's key, and the signs under which it may.

        It raises what the guard does. None if the arguments are not arranged as the example's.
        """
        names = self._spec.child(1).context
        if not self._is_plain or kwargs.keys() != set(names):
            return None
        inputs, spec = pytree.tree_flatten((args, {name: kwargs[name] for name in names}))
        if spec != self._spec:
            return None
        noted = [signs.layout(weight, with_address=False) for weight, _ in self._guard.weights]
        if self._guard.autocast:  # A key tells only whether it is on.
            noted.append(signs.answer(autocast_state, self._guard.autocast))
        self._guard(*inputs)
        if (bare := self._bare) is None or bare.forward is not self.code:
            bare = self._bare = _Bare(self.code, bare_function(self._module), {})
        packed = tuple(self._packs and _has_gaps(x) for x in inputs)
        if packed not in bare.by_packing:
            bare.by_packing[packed] = flattening(bare.function, self._spec, packed)
        return bare.by_packing[packed], signs.joined(noted)


def _has_gaps(given: object) -> bool:
    return isinstance(given, Tensor) and not given.is_contiguous()
