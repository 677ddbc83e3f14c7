"""One capture, lowered and packed, and the path of a call through it."""

import itertools
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fused import torch_compat
from fused.errors import IncompleteError, UsageError
from fused.graph.following.stores import is_strided
from fused.graph.tracing.guards import UncoveredError, aliases_in
from fused.launch import tracing
from fused.runtime.base import native
from fused.runtime.base.locks import Lock
from fused.runtime.execution import call_plans
from fused.runtime.execution.call_plans import CallPlan, Recording
from fused.runtime.memory.arena import Arena
from fused.runtime.planning import constants
from fused.runtime.serving.calling import Convention
from fused.runtime.serving.program import Program, bare_size_check
from fused.runtime.serving.undo import Undo
from fused.runtime.symbolic.shapes import parameters_of
from fused.runtime.weights.watch import WeightWatch

_NO_LATEST = (lambda *_: False, None)
_MAX_RECORDINGS = 16
NO_GRADIENTS = (
    "an optimized model computes no gradients; call it under torch.no_grad(), "
    "or train the model or fused.fuse(model, args)"
)
NO_AUTOCAST = (
    "an optimized model does not run under autocast; leave the block, or cast the model "
    "and optimize that"
)


class UnpreparedError(UncoveredError):
    """The graph holds for the call, but a live call must not wait for what is missing."""


class StaleError(UnpreparedError):
    """The weights are no longer those that were packed."""

    def __init__(self) -> None:
        super().__init__("the weights have changed")


class RuntimeState:
    """For one state of the weights. Whoever calls it sees to it that they stay where they are."""

    _spare_bytes = 0

    def __init__(
        self, model: Any, program: Program, use_arena: bool, also_watched: Sequence[Tensor] = ()
    ) -> None:
        function = model.forward if isinstance(model, nn.Module) else model
        self.convention = Convention(function, program.inputs, program.outputs)
        self.program, self.guard, self.lowered = program, program.guard, program.lowered
        self._check_sizes = bare_size_check(self.guard)
        self.device, self._use_arena = self.lowered.device, use_arena
        # Why each shape must be recorded for itself.
        self.fixed_shapes = None if native.serves(self.device) else "the native loop does not run"
        self.shapes_planned = self.shapes_recorded = 0
        # Recording runs the graph, so only a real call can record one that has effects.
        self.has_effects = self.records_in_calls = program.has_effects
        self._lock, self._clock = Lock(), itertools.count()
        # Those not in use. There are as many as there have been calls at once.
        self.arenas: list[Arena] = []
        self.plans: dict[Hashable, CallPlan] = {}
        # Those with symbolic sizes, the last used first, each after the kind of inputs it takes.
        self._recordings: deque[tuple[Hashable, Recording]] = deque(maxlen=_MAX_RECORDINGS)
        # The last call's plan, after a quick test of whether it serves the next call too.
        self._latest: tuple[Callable[..., bool], Any] = _NO_LATEST
        with torch.inference_mode(False), torch.no_grad():
            weights = {
                node: held.detach() if is_strided(held) else held
                for node, held in self.lowered.attributes.items()
            }
            copied = [weights[node] for node in constants.copied_weights(self.lowered)]
            if not all(map(is_strided, copied)):
                raise IncompleteError("it would copy a weight whose memory cannot be watched")
            self.watch = WeightWatch([*copied, *also_watched])
            with self.watch.undisturbed(StaleError):
                self.constants = constants.evaluate(
                    self.lowered, weights, lambda node: self.watch.fingerprint(weights[node])
                )
        self._undo = Undo(self.lowered, weights)
        self.is_repeatable = not (self.has_effects or self._undo.is_needed)

    def call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """If it raises an error, nothing has been written."""
        inputs = self.convention.flatten(args, kwargs)
        is_alike, plan = self._latest
        if (
            is_alike(*inputs)
            and self.watch.is_quiet()
            and not (torch_compat.may_have_tangents() or torch_compat.function_modes())
        ):
            return self._run(plan, inputs)
        refuse_unsupported(inputs)
        return self._call_on(inputs)

    def _call_on(self, inputs: Sequence[Any]) -> Any:
        if not self.holds():
            raise StaleError
        if not self._undo.is_needed:
            return self._find_and_run(inputs)
        with self._undo.on_error(inputs):
            return self._find_and_run(inputs)

    def _find_and_run(self, inputs: Sequence[Any]) -> Any:
        if (plan := self.plans.get(key := signature(inputs))) is None:
            plan, outputs = self.new_plan(inputs, key, self.records_in_calls)
            if outputs is not None:
                return self.convention.unflatten(outputs)
        plan.used_at = next(self._clock)
        if not self._undo.is_needed:
            self._latest = _matcher(inputs), plan
        return self._run(plan, inputs)

    def holds(self) -> bool:
        return self.watch.is_quiet() or self.watch.holds()

    def prepare(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        """Do what such a call would otherwise wait for. The graph may write to the arguments."""
        inputs = self.convention.flatten(args, kwargs)
        if self.has_effects:
            with torch.no_grad():
                self.guard.forward(*inputs)
        elif (key := signature(inputs)) not in self.plans:
            self.new_plan(inputs, key, may_record=True)

    def _run(self, plan: CallPlan, inputs: Sequence[Any]) -> Any:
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

    def new_plan(
        self, inputs: Sequence[Any], key: Hashable, may_record: bool
    ) -> tuple[CallPlan, list[Any] | None]:
        """With the call's outputs, if it had to be run to be planned."""
        plan, outputs = self._plan(inputs, may_record)
        plan.used_at = next(self._clock)
        with self._lock.held:
            self.shapes_planned += 1
            self.shapes_recorded += outputs is not None
            call_plans.make_room(self.plans, plan)
            self.plans[key] = plan
        return plan, outputs

    def _plan(self, inputs: Sequence[Any], may_record: bool) -> tuple[CallPlan, list[Any] | None]:
        plan = self._recorded_plan(inputs) if self._has_safe_sizes(inputs) else None
        if plan is None:
            with torch.no_grad():
                self.guard.forward(*inputs)
            plan = self._recorded_plan(inputs)
        if plan is not None:
            return plan, None
        if not may_record:
            raise UnpreparedError("its sizes have yet to be planned")
        with self.watch.undisturbed(StaleError):  # A plan may hold values of the weights.
            return self._record(inputs, _kind_of(inputs))

    def _has_safe_sizes(self, inputs: Sequence[Any]) -> bool:
        """Inputs of a recording's kind have passed all of the guard but its test of their sizes."""
        assumed = self.guard.assumptions
        if assumed is None or assumed.layouts is not None or assumed.requires_grad is not None:
            return False
        try:
            self._check_sizes(*inputs)
        except Exception:  # They may be of no recording's kind.
            return False
        return not any(assumed.zeros) and all(map(Tensor.numel, tracing.tensors_in(inputs)))

    def _recorded_plan(self, inputs: Sequence[Any]) -> CallPlan | None:
        kind, parameters = _kind_of(inputs), parameters_of(inputs)
        for place, (recorded_kind, recording) in enumerate(self._recordings.copy()):
            if recorded_kind == kind and (plan := recording.plan_for(parameters)):
                self._recordings.rotate(-place)
                return plan
        return None

    def _record(self, inputs: Sequence[Any], kind: Hashable) -> tuple[CallPlan, list[Any]]:
        call = (self.lowered, self.constants, inputs, self.device)
        recording, plan, outputs = call_plans.record(
            *call, arena=self._use_arena, spare_bytes=self._spare_bytes
        )
        self._recordings.appendleft((kind, recording))
        return plan, outputs


class SteppingState(RuntimeState):
    """For calls whose shapes never repeat. A recording takes their sizes, and no plan is kept.

    The caller sees to `refuse_unsupported`.
    """

    _spare_bytes = 4 << 20  # Recording again would slow the text down, to save next to nothing.

    def call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        return self._call_on(self.convention.flatten(args, kwargs))

    def _find_and_run(self, inputs: Sequence[Any]) -> Any:
        plan, outputs = self._plan(inputs, self.records_in_calls)
        return self._run(plan, inputs) if outputs is None else self.convention.unflatten(outputs)

    def new_plan(
        self, inputs: Sequence[Any], key: Hashable, may_record: bool
    ) -> tuple[CallPlan, list[Any] | None]:
        plan, outputs = self._plan(inputs, may_record)
        self.shapes_planned += outputs is not None
        self.shapes_recorded += outputs is not None
        return plan, outputs

    def prepare(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        if self.fixed_shapes is not None:  # Eager is far quicker than a recording for each step.
            raise IncompleteError(f"its steps each hold for one length: {self.fixed_shapes}")
        super().prepare(args, kwargs)


def _kind_of(inputs: Sequence[Any]) -> Hashable:
    """A signature, without the sizes and strides."""
    kinds = [
        (x.dtype, x.ndim, x.layout, x.device, x.is_neg(), x.is_conj())
        if isinstance(x, Tensor)
        else repr(x)
        for x in inputs
    ]
    return *kinds, aliases_in(inputs)


def signature(inputs: Sequence[Any]) -> tuple[Any, ...]:
    """Equal for two calls only if one plan serves both."""
    return *map(_describe, inputs), aliases_in(inputs)


def _describe(x: Any) -> Hashable:
    if not isinstance(x, Tensor):
        return repr(x)
    strides = x.stride() if is_strided(x) else x.layout
    return x.shape, strides, x.dtype, x.device, x.is_neg(), x.is_conj()


def _matcher(inputs: Sequence[Any]) -> Callable[..., bool]:
    """Whether other inputs have these ones' signature, under the same modes, such as autocast.

    It is false of inputs among which a tensor repeats.
    """
    if aliases_in(inputs) or not all(
        type(x) is Tensor and is_strided(x) and not x.requires_grad for x in inputs
    ):
        return _NO_LATEST[0]
    return torch_compat.layout_check(*inputs)  # A tenth of the time of `signature`.


def refuse_unsupported(inputs: Sequence[Any]) -> None:
    if torch_compat.is_any_autocast_enabled():
        raise UsageError(NO_AUTOCAST)
    if torch_compat.function_modes() and not torch_compat.modes_only_name_a_device():
        raise UncoveredError("a TorchFunctionMode is active", False)
    for x in tracing.tensors_in(inputs):
        if x.is_nested:
            raise UncoveredError("an input is a nested tensor", False)
        if not tracing.is_unobserved(x):
            raise UsageError(
                "an optimized model takes plain tensors, and cannot be traced or transformed; "
                "use the model or fused.fuse(model, args) for that"
            )
        if tracing.has_tangent(x) or tracing.needs_gradients([x]):
            raise UsageError(f"an input asks for gradients, but {NO_GRADIENTS}")
