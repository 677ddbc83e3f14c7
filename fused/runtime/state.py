"""One optimised model's state, and the path of a call through it."""

import itertools
import threading
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.export import ExportedProgram
from torch.fx import GraphModule

from fused.errors import UsageError
from fused.graph.guards import GUARD, GuardError
from fused.graph.nodes import value
from fused.launch import tracing
from fused.runtime import call_plans, constants
from fused.runtime.call_plans import CallPlan
from fused.runtime.calling import Convention
from fused.runtime.constants import is_strided
from fused.runtime.lowering.pipeline import lower
from fused.runtime.memory.arena import Arena
from fused.runtime.weights import Watch, Weights

_NO_LATEST = (lambda *_: False, None, None)
NO_GRADIENTS = (
    "an optimized model computes no gradients; call it under torch.no_grad(), "
    "or train the model or fused.fuse(model, args)"
)
NO_AUTOCAST = (
    "an optimized model does not run under autocast; leave the block, or cast the model "
    "and optimize that"
)


class FallbackWarning(RuntimeWarning):
    """The captured graph does not cover a call, so the original model answered it."""


@dataclass(frozen=True)
class Generation:
    """All that follows from one state of the weights. A call keeps to the one it began with."""

    watch: Watch
    constants: constants.Constants
    plans: dict[Hashable, CallPlan] = field(default_factory=dict)


class Engine:
    def __init__(self, model: Any, captured: GraphModule, use_arena: bool) -> None:
        self._model = model
        owner = getattr(model, "__self__", model)
        function = model.forward if isinstance(model, nn.Module) else model
        self.convention = Convention(function, captured._in_spec, captured._out_spec)  # type: ignore[arg-type]
        self._guard = getattr(captured, GUARD, None)
        self.lowered = lower(captured)
        self._weights = Weights(owner, self.lowered.attributes)
        traced = (value(node) for node in self.lowered.graph.nodes)
        devices = {tensor.device for tensor in traced if isinstance(tensor, Tensor)}
        self.device = min(devices, key=lambda d: d.type == "cpu", default=torch.device("cpu"))
        self._use_arena = use_arena
        self._lock = threading.RLock()
        self._clock = itertools.count()
        # Those not in use. There are as many as there have been calls at once.
        self.arenas: list[Arena] = []
        self.generation = self._derive()
        # The last call's plan, after a quick test of whether it serves the next call too.
        self._latest: tuple[Callable[..., bool], Any, Any] = _NO_LATEST

    def call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        inputs = self.convention.flatten(args, kwargs)
        is_alike, generation, plan = self._latest
        if not (
            is_alike(*inputs) and generation.watch.is_quiet() and forward_ad._current_level < 0
        ):
            _refuse_unsupported(inputs)
            generation = self.current()
            if (plan := generation.plans.get(signature(inputs))) is None:
                return self._first_call(generation, inputs, args, kwargs)
            plan.used_at = next(self._clock)
            self._latest = _matcher(inputs), generation, plan
        try:
            arena = self.arenas.pop()
        except IndexError:
            arena = None
        if arena is None or arena.size < plan.arena_size:
            del arena
            arena = Arena(plan.arena_size, self.device)
        outputs = plan.run(arena, *inputs)
        # A device may still be working in it. There, torch's allocator orders reuse by stream.
        if arena.is_cpu:
            self.arenas.append(arena)
        return self.convention.unflatten(outputs)

    def _first_call(
        self, generation: Generation, inputs: Sequence[Any], args: Any, kwargs: Any
    ) -> Any:
        try:
            return self.convention.unflatten(self.record(generation, inputs)[1])
        except GuardError as error:
            if isinstance(self._model, ExportedProgram):
                raise
            warnings.warn(f"the original model ran instead: {error}", FallbackWarning, stacklevel=6)
        with torch.no_grad():
            return self._model(*args, **kwargs)

    def record(self, generation: Generation, inputs: Sequence[Any]) -> tuple[CallPlan, list[Any]]:
        if self._guard is not None:
            with torch.no_grad():
                self._guard(*inputs)
        key = signature(inputs)
        plan, outputs = call_plans.record(
            self.lowered, generation.constants, inputs, self.device, self._use_arena
        )
        plan.used_at = next(self._clock)
        with self._lock:
            call_plans.make_room(generation.plans, plan)
            generation.plans[key] = plan
        return plan, outputs

    def current(self) -> Generation:
        generation = self.generation
        return generation if generation.watch.is_quiet() else self.refresh()

    def refresh(self) -> Generation:
        with self._lock:
            if not self.generation.watch.holds():
                self._latest = _NO_LATEST
                self.generation = self._derive()
            return self.generation

    def _derive(self) -> Generation:
        with torch.inference_mode(False), torch.no_grad():
            values = self._weights.read()
            watch = Watch(self._weights, values, constants.copied_weights(self.lowered))
            return Generation(watch, constants.evaluate(self.lowered, values))


def signature(inputs: Sequence[Any]) -> Hashable:
    """Equal for two calls only if one plan serves both."""
    return tuple(map(_describe, inputs))


def _describe(x: Any) -> Hashable:
    if not isinstance(x, Tensor):
        return repr(x)
    strides = x.stride() if is_strided(x) else x.layout
    return x.shape, strides, x.dtype, x.device, x.is_neg(), x.is_conj()


def _matcher(inputs: Sequence[Any]) -> Callable[..., bool]:
    """Whether other inputs have these ones' signature, under the same modes, such as autocast."""
    if not all(type(x) is Tensor and is_strided(x) and not x.requires_grad for x in inputs):
        return _NO_LATEST[0]
    # torch.compile's own check, which takes a tenth of the time of `signature`.
    guards: Any = torch._C._dynamo.guards.TensorGuards
    check: Callable[..., bool] = guards(
        *inputs, dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check
    return check


def _refuse_unsupported(inputs: Sequence[Any]) -> None:
    if torch._C._is_any_autocast_enabled():
        raise UsageError(NO_AUTOCAST)
    for x in tracing.tensors_in(inputs):
        if not tracing.is_unobserved(x):
            raise UsageError(
                "an optimized model takes plain tensors, and cannot be traced or transformed; "
                "use the model or fused.fuse(model, args) for that"
            )
        is_dual = forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None
        if is_dual or tracing.needs_gradients([x]):
            raise UsageError(f"an input asks for gradients, but {NO_GRADIENTS}")
