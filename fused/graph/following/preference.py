"""Whether a graph or its model's own code is to answer, where both would be right.

They are timed once, when the graph is new, so that one call always gives the same bits.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fused.graph.following.reach import Reach
from fused.graph.tracing.guards import map_tensors
from fused.launch.tracing import tensors_in

# In a longer call, what either side spends around its ops does not count.
_LONGEST_CALL_SECONDS = 0.01
_TURN_SECONDS, _RACE_SECONDS, _FEWEST_TURNS, _MOST_TURNS = 0.0003, 0.1, 7, 31
_CLEAR_LEAD = 1.01
_GROWTH = 2  # A fused graph that lost gets the calls that are over so many times as large.
Side = Callable[..., Any]


@dataclass
class Preference:
    is_fused: bool = True  # If not, the graph runs the model's own ops.
    elements: int = 0  # in the inputs on which they were timed
    model_wins: dict[bool, bool] = field(default_factory=dict)  # by whether gradients are on

    def takes_the_model(self, args: Any, kwargs: Any) -> bool:
        if not self.model_wins.get(torch.is_grad_enabled(), not self.is_fused):
            return False
        return not self.is_fused or _elements_in(args, kwargs) <= _GROWTH * self.elements

    def measure(
        self,
        sides: Callable[[Any, Any], tuple[Side, Side] | None],
        reach: Reach,
        args: Any,
        kwargs: Any,
        trains: bool,
    ) -> None:
        """`sides` gives the graph and the model for a call. They must write to nothing.

        With `trains`, they are also timed with a backward pass.
        """
        args, kwargs = map_tensors(_leaf_like, (args, kwargs))
        tensors = tensors_in([*pytree.tree_leaves((args, kwargs)), *reach.objects])
        if torch.are_deterministic_algorithms_enabled() or not all(x.is_cpu for x in tensors):
            return
        self.elements, trained = _elements_in(args, kwargs), [x for x in tensors if x.requires_grad]
        # A backward pass must not reach the user's hooks, or a graph of theirs.
        trains &= all(x.is_leaf and not x._backward_hooks for x in trained)
        with ExitStack() as stack, suppress(Exception):  # A real call will meet that error too.
            stack.enter_context(torch.random.fork_rng([]))
            for generator, _ in reach.generators:
                stack.callback(generator.set_state, generator.get_state())
            for mode in (False, True) if trains else (False,):
                with torch.set_grad_enabled(mode):
                    if pair := sides(args, kwargs):
                        steps = [
                            _step(side, args, kwargs, trained if mode else ()) for side in pair
                        ]
                        if not (ratios := time_in_turns(*steps)):
                            return
                        self._judge(mode, ratios)

    def _judge(self, mode: bool, ratios: Sequence[float]) -> None:
        """A fused graph gives other bits, so it must lose three turns in four to give way."""
        low, median, _ = statistics.quantiles(ratios)
        self.model_wins[mode] = low > _CLEAR_LEAD if self.is_fused else median > 1


def time_in_turns(graph: Callable[[], object], model: Callable[[], object]) -> list[float]:
    """The graph's time over the model's, in each turn. Nothing, if a call is long."""
    if _seconds(model, 1) > 10 * _LONGEST_CALL_SECONDS:
        return []
    if (seconds := min(_seconds(model, 1) for _ in range(2))) > _LONGEST_CALL_SECONDS:
        return []
    _seconds(graph, 3)  # It builds and plans its kernels.
    calls = 1 + int(_TURN_SECONDS / seconds)
    turns = min(max(int(_RACE_SECONDS / (2 * calls * seconds)), _FEWEST_TURNS), _MOST_TURNS)
    ratios = []
    for turn in range(turns):
        taken = {side: _seconds(side, calls) for side in (graph, model)[:: 1 if turn % 2 else -1]}
        ratios.append(taken[graph] / taken[model])
    return ratios


def _seconds(call: Callable[[], object], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return max(time.perf_counter() - start, 1e-9)


def _step(side: Side, args: Any, kwargs: Any, trained: Sequence[Tensor]) -> Callable[[], object]:
    def with_backward() -> None:
        results = tensors_in(pytree.tree_leaves(side(*args, **kwargs)))
        if outputs := [y for y in results if y.requires_grad]:
            gradients = list(map(torch.ones_like, outputs))
            torch.autograd.grad(outputs, trained, gradients, allow_unused=True)

    return with_backward if trained else lambda: side(*args, **kwargs)


def _leaf_like(x: Tensor) -> Tensor:
    return x.detach().requires_grad_(x.requires_grad)


def _elements_in(args: Any, kwargs: Any) -> int:
    return sum(x.numel() for x in tensors_in(pytree.tree_leaves((args, kwargs))))
