"""`optimize`, and the module that it returns."""

from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from fused import torch_compat
from fused.errors import UsageError
from fused.graph.capture import Arguments, Keywords, Model, capture, examples
from fused.runtime.call_plans import CallPlan
from fused.runtime.memory.planner import MemoryPlan
from fused.runtime.state import NO_AUTOCAST, NO_GRADIENTS, RuntimeState, signature


def optimize(model: Model, args: Arguments = (), kwargs: Keywords = None) -> "Optimized":
    """Return a module for inference that is called like `model`: fused, packed and planned.

    `args` and `kwargs` are example inputs; other batch sizes and lengths work too. The result
    shares the model's weights and follows changes to them. Several threads may call it at once.

    >>> fast = fused.optimize(model.eval(), (), inputs)  # doctest: +SKIP
    >>> fast(**inputs).last_hidden_state  # doctest: +SKIP
    """
    return Optimized(model, args, kwargs)


@dataclass(frozen=True)
class HeldMemory:
    """Bytes kept between calls, beside the model's own weights."""

    arenas: int
    packed_weights: int
    folded_constants: int

    @property
    def total(self) -> int:
        return self.arenas + self.packed_weights + self.folded_constants


class Optimized(nn.Module):
    """What `optimize` returns. Its parameters and `state_dict` are the model's own."""

    _state: RuntimeState

    def __init__(
        self, model: Model, args: Arguments = (), kwargs: Keywords = None, *, arena: bool = True
    ) -> None:
        """Without `arena`, each kernel is a call from Python with a new result: for ablations."""
        super().__init__()
        if isinstance(model, Optimized):
            model = model._model
        if torch_compat.is_any_autocast_enabled():
            raise UsageError(NO_AUTOCAST)
        if isinstance(model, ExportedProgram) and not (args or kwargs):
            args, kwargs = model.example_inputs or ((), {})
        args, kwargs = pytree.tree_map_only(Tensor, Tensor.detach, examples(args, kwargs))
        state = RuntimeState(model, capture(model, args, kwargs), arena)
        vars(self).update(_state=state, _model=model, training=False)
        if isinstance(model, nn.Module):
            shared = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
            vars(self).update({name: vars(model)[name] for name in shared})
        # Builds the kernels now, unless a trial run would advance the model's state.
        if not state.lowered.writes("get_attr"):
            self._plan_for(args, kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return torch.compiler.disable(self._state.call)(args, kwargs)
        return self._state.call(args, kwargs)

    def memory_plan(self, *args: Any, **kwargs: Any) -> MemoryPlan:
        """Where the intermediates of a call with these arguments lie in the arena."""
        return self._plan_for(args, kwargs).memory

    def torch_ops(self, *args: Any, **kwargs: Any) -> tuple[str, ...]:
        """The nodes of such a call that torch runs, from Python, for want of a kernel of ours."""
        return self._plan_for(args, kwargs).torch_ops

    def held_memory(self) -> HeldMemory:
        weight_state = self._state.weight_state
        folded = sum(plan.folded_bytes for plan in list(weight_state.plans.values()))
        return HeldMemory(
            sum(arena.size for arena in self._state.arenas),
            weight_state.constants.packed_bytes,
            weight_state.constants.folded_bytes + folded,
        )

    def refresh(self) -> None:
        """Compare every weight in full. Needed only after a write that torch cannot report."""
        self._state.refresh()

    def _plan_for(self, args: Any, kwargs: Any) -> CallPlan:
        state = self._state
        inputs = state.convention.flatten(args, kwargs)
        weight_state = state.current()
        if plan := weight_state.plans.get(signature(inputs)):
            return plan
        if state.lowered.writes("get_attr"):
            raise UsageError("this model changes its own state; call it with these inputs first")
        if state.lowered.writes("placeholder"):
            inputs = pytree.tree_map_only(Tensor, _stand_in, list(inputs))
        with torch.random.fork_rng([state.device] if state.device.type == "cuda" else []):
            return state.record(weight_state, inputs)[0]

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise UsageError(NO_GRADIENTS)
        return self

    def __getattr__(self, name: str) -> Any:
        """Also the model's plain attributes, such as `config`. Its methods would bypass this."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            found = getattr(vars(self).get("_model"), name, callable)
            if callable(found) or name.startswith("_"):
                raise
            return found

    def __reduce_ex__(self, _: Any) -> NoReturn:
        raise UsageError(
            "an optimized model cannot be copied or pickled; save the model, and optimize it again"
        )


def _stand_in(x: Tensor) -> Tensor:
    """A copy with the same strides."""
    whole = torch.empty(0, dtype=x.dtype, device=x.device)
    return whole.set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
