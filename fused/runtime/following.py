"""The captures of one optimised model."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from torch import nn
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from fused.graph.following.follower import Follower
from fused.graph.following.watch import Places
from fused.graph.guards import UncoveredError
from fused.runtime.state import RuntimeState, refuse_unsupported


class RuntimeFollower(Follower[RuntimeState]):
    for_inference = True

    def __init__(
        self, model: Callable[..., Any], use_arena: bool, module: nn.Module | None = None
    ) -> None:
        """`module` holds the weights, if `model` is only its forward."""
        super().__init__(model)
        self._module = module
        self._use_arena = use_arena

    def prepare(self, graph: GraphModule) -> tuple[RuntimeState, Places]:
        state = RuntimeState(self.followed_model, graph, self._use_arena, self._module)
        return state, state.weights.places()

    def admit(self, args: Any, kwargs: Any) -> None:
        with suppress(UncoveredError):
            refuse_unsupported(pytree.tree_leaves((args, kwargs)))

    def states(self) -> Iterator[RuntimeState]:
        return (capture.runner for capture in self.captures if capture.runner is not None)
