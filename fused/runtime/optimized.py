"""`optimize`, and the module that it returns."""

import copy
import io
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from fused import torch_compat
from fused.errors import UsageError
from fused.graph.replacing.replacements import Replace, Replacements
from fused.graph.tracing.capture import Arguments, Keywords, Model, as_module, examples
from fused.graph.tracing.guards import map_tensors
from fused.runtime.execution.call_plans import CallPlan
from fused.runtime.kernels.precision import Precision
from fused.runtime.memory.planner import MemoryPlan
from fused.runtime.serving import blueprints
from fused.runtime.serving.examples import copy_of
from fused.runtime.serving.separate import ModelFollower, ProgramFollower
from fused.runtime.serving.state import NO_AUTOCAST, NO_GRADIENTS, RuntimeState, signature
from fused.text.tables.html import table_html
from fused.text.tables.layout import Table
from fused.text.units import format_value

_SHARED = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
_REBUILT = ("_follower", "_call", "_compiled_call_impl", "_replacements")


def optimize(
    model: Model,
    args: Arguments = (),
    kwargs: Keywords = None,
    *,
    weights: str | None = None,
    activations: str | None = None,
    replace: Replace = None,
) -> "Optimized":
    """Return a module for inference that is called like `model`: fused, packed and planned.

    The result shares the model's weights and follows changes to them. Several threads may call it
    at once. Call `eval()` first, or it keeps the model's dropout.

    Calling the result with another dtype, rank, device or set of arguments raises
    `fused.UsageError`, and so do gradients, autocast, tracing and `vmap`. If a size takes another
    branch of the model's code, or the model writes to a cache, the original model answers with a
    `FallbackWarning`. Unlike after `optimize_`, a call waits for packing and planning, and is not
    timed against the model. Only a further capture is made in the background.

    Args:
        model: A module, a function or an `ExportedProgram`.
        args, kwargs: Example inputs. Other batch sizes and lengths work too.
        weights: "bfloat16" or "int8", to round the weights of the linear layers. That is faster,
            and changes the results a little.
        activations: The same type, to round their inputs too and multiply in it. See
            `fused.runtime.kernels.precision`.
        replace: `{reference: kernel}`, to call your kernel wherever the model computes the function
            `reference`. See `fused.graph.replacing`.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()).eval()
        >>> x = torch.randn(8, 64)
        >>> y = fused.optimize(model, (x,))(torch.randn(3, 64))
    """
    return Optimized(model, args, kwargs, weights=weights, activations=activations, replace=replace)


@dataclass(frozen=True)
class HeldMemory:
    """Bytes kept between calls, beside the model's own weights.

    Attributes:
        arenas: The blocks of memory in which calls keep their intermediate results.
        packed_weights: The copies of the weights that the kernels read.
        folded_constants: Values that were computed once, since they follow from weights or shapes
            alone.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()).eval()
        >>> x = torch.randn(8, 64)
        >>> fast = fused.optimize(model, (x,))
        >>> total = fast.held_memory().total
    """

    arenas: int
    packed_weights: int
    folded_constants: int

    @property
    def total(self) -> int:
        return self.arenas + self.packed_weights + self.folded_constants

    def _repr_html_(self) -> str:
        parts = [*vars(self).items(), ("total", self.total)]
        rows = [(name.replace("_", " "), format_value(size, "bytes")) for name, size in parts]
        return table_html(Table.of([("held between calls", "size"), *rows]))


def held_by(states: Iterable[RuntimeState]) -> HeldMemory:
    arenas = folded = 0
    packed: dict[int, int] = {}
    for state in states:
        arenas += sum(arena.size for arena in state.arenas)
        packed |= {id(tensor): tensor.nbytes for tensor in state.constants.packed}
        folded += state.constants.folded_bytes
        folded += sum(plan.folded_bytes for plan in list(state.plans.values()))
    return HeldMemory(arenas, sum(packed.values()), folded)


class Optimized(nn.Module):
    """What `optimize` returns. Its parameters and `state_dict` are the model's own.

    Args:
        model, args, kwargs, weights, activations, replace: As for `optimize`.
        arena: False makes each kernel a call from Python with a new result, to show what the arena
            gains.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()).eval()
        >>> x = torch.randn(8, 64)
        >>> fast = fused.optimize(model, (x,))
        >>> fast.torch_ops(x)
        ()
    """

    _call: Callable[[Any, Any], Any]
    _follower: ModelFollower | ProgramFollower
    _replacements: Replacements
    _weights: str | None = None
    _activations: str | None = None

    def __init__(
        self,
        model: Model,
        args: Arguments = (),
        kwargs: Keywords = None,
        *,
        arena: bool = True,
        weights: str | None = None,
        activations: str | None = None,
        replace: Replace = None,
    ) -> None:
        """Without `arena`, each kernel is a call from Python with a new result: for ablations."""
        super().__init__()
        Precision(weights, activations)
        replacements = Replacements(replace)
        if isinstance(model, Optimized):
            model = model._model
        if torch_compat.is_any_autocast_enabled():
            raise UsageError(NO_AUTOCAST)
        if isinstance(model, ExportedProgram) and not (args or kwargs):
            args, kwargs = model.example_inputs or ((), {})
        args, kwargs = pytree.tree_map_only(Tensor, Tensor.detach, examples(args, kwargs))
        vars(self).update(_model=model, _arena=arena, training=False)
        vars(self).update(_weights=weights, _activations=activations)
        if isinstance(model, nn.Module):
            vars(self).update({name: vars(model)[name] for name in _SHARED})
        elif not isinstance(model, ExportedProgram):
            as_module(model)
        self._follow(replacements).start(args, kwargs)
        replacements.warn_of_the_unmatched()

    def _follow(self, replacements: Replacements) -> ModelFollower | ProgramFollower:
        kind = ProgramFollower if isinstance(self._model, ExportedProgram) else ModelFollower
        precision = Precision(self._weights, self._activations)
        follower = kind(self._model, precision, replacements, self._arena)
        vars(self).update(_follower=follower, _call=follower.call, _replacements=replacements)
        return follower

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return torch.compiler.disable(self._call)(args, kwargs)
        return self._call(args, kwargs)

    def memory_plan(self, *args: Any, **kwargs: Any) -> MemoryPlan:
        """Where the intermediates of a call with these arguments lie in the arena."""
        return self._plan_for(args, kwargs).memory

    def torch_ops(self, *args: Any, **kwargs: Any) -> tuple[str, ...]:
        """The nodes of such a call that torch runs, from Python, for want of a kernel of ours."""
        return self._plan_for(args, kwargs).torch_ops

    def held_memory(self) -> HeldMemory:
        """The bytes that are kept between calls."""
        return held_by(self._follower.states())

    def refresh(self) -> None:
        """Allow further captures of a model that has changed many times."""
        if isinstance(self._follower, ModelFollower):
            self._follower.allowance.refill()

    def _plan_for(self, args: Any, kwargs: Any) -> CallPlan:
        state = self._follower.state_for(args, kwargs)
        inputs = state.convention.flatten(args, kwargs)
        if plan := state.plans.get(key := signature(inputs)):
            return plan
        if state.lowered.has_own_state:
            raise UsageError("this model changes its own state; call it with these inputs first")
        with torch.random.fork_rng([state.device] if state.device.type == "cuda" else []):
            return state.new_plan(map_tensors(copy_of, list(inputs)), key, may_record=True)[0]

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
            if found is callable or name.startswith("_"):
                raise
            if callable(found):
                raise AttributeError(
                    f"{name} is a method of the model, and would not use the optimized module; "
                    f"call it on the model, after fused.optimize_(model) to speed it up"
                ) from None
            return found

    def __setattr__(self, name: str, value: Any) -> None:
        model = vars(self).get("_model")
        if (
            isinstance(model, nn.Module)
            and hasattr(model, name)
            and not hasattr(nn.Module, name)
            and name not in vars(self)
        ):
            setattr(model, name, value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the captures too, but packs and plans for itself."""
        state = {name: held for name, held in vars(self).items() if name not in _REBUILT}
        if self._replacements:
            state["_replace"] = self._replacements.stored()
        if isinstance(self._follower, ModelFollower):
            own = (capture.blueprint for capture in self._follower.captures)
            return state | {"_captures": blueprints.saved(own)}
        program, archive = copy.copy(state.pop("_model")), io.BytesIO()
        program.example_inputs = None
        torch.export.save(program, archive)
        return state | {"_pt2": archive.getvalue()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        captures = state.pop("_captures", [])
        replacements = Replacements.from_stored(state.pop("_replace", ()))
        if "_pt2" in state:
            state["_model"] = torch.export.load(io.BytesIO(state.pop("_pt2")))
        super().__setstate__(state)
        if isinstance(follower := self._follow(replacements), ModelFollower):
            follower.has_lost_captures = bool(captures)
            for _, blueprint in blueprints.opened(captures):
                follower.add(blueprint)
