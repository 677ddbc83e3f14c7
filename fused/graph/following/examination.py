"""Captures a model, and finds out whether the graph can stand in for it, and for how long."""

import contextvars
import inspect
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from fused import torch_compat
from fused.errors import summary
from fused.graph.following import stores, trust
from fused.graph.following.derived import derived_in
from fused.graph.following.observer import UnfollowableError
from fused.graph.following.reach import Reach
from fused.graph.following.trial_run import Effect, Repack, Trials, Write, difference
from fused.graph.tracing.capture import CaptureError, as_module, capture
from fused.graph.tracing.guards import KeyOrder, guard_of

_CHECKPOINT = "torch/utils/checkpoint.py"
_COMPILING = ("is_compiling", "is_exporting")
# transformers' own way of taking a cache apart forgets how many tokens a sliding window has seen.
_CACHE_MODULE, _CACHES_REBUILT_WHOLE = "transformers.cache_utils", {"DynamicCache", "DynamicLayer"}


@dataclass
class Examination:
    example: tuple[Any, Any]
    key_order: KeyOrder
    reach: Reach = field(init=False)  # all that the verdict below rests on
    graph: GraphModule | None = None
    # Why the model itself must answer, for as long as it stays as it is.
    refusal: str | None = None
    failure: CaptureError | None = None
    # Whether a real call will end that, as by filling a cache.
    is_passing: bool = False
    # Whether that is only a library's, so that a call of our own would leave the model as it is.
    awaits_a_library: bool = False
    has_failed: bool = False  # whether the model raised an error
    ran_to_its_end: bool = False  # and so does nothing that we do not know
    uses_checkpoints: bool = False
    expected: Effect | None = None  # of the model on the example
    written: list[Write] = field(default_factory=list)  # on every call, and so no change of state


def examine(
    model: Callable[..., Any],
    args: Any,
    kwargs: Any,
    *,
    needs_graph: bool,
    for_inference: bool,
    repack: Repack = lambda result: result,
    may_call: bool = True,
) -> Examination:
    """The model, its arguments and torch's generator are left as they were.

    With `needs_graph` there is a graph even if it is refused, or else a CaptureError. Then the
    model may be called once for real, if all that this does is to fill a library's caches.
    """
    trials = Trials(model, args, kwargs, not needs_graph, repack)
    key_order = KeyOrder(inspect.signature(as_module(model).forward), args, kwargs)
    found = Examination((args, kwargs), key_order)
    with torch.set_grad_enabled(torch.is_grad_enabled() and not for_inference):
        contextvars.copy_context().run(_examine, trials, found, needs_graph, for_inference)
    if found.awaits_a_library and needs_graph and may_call:
        model(*args, **kwargs)
        return examine(
            model, args, kwargs, needs_graph=True, for_inference=for_inference, may_call=False
        )
    found.reach = _final_reach(trials, found, for_inference)
    found.uses_checkpoints = any(file.endswith(_CHECKPOINT) for file in trials.observer.files)
    return found


def _examine(trials: Trials, found: Examination, needs_graph: bool, for_inference: bool) -> None:
    expected = found.expected = _run_model(trials, found, is_snapshot=needs_graph and for_inference)
    if found.refusal is None or needs_graph:
        try:
            found.graph = _capture(trials, found)
            if not for_inference:
                unclear = _attach_loose_tensors(found.graph, trials.reach)
                found.refusal = found.refusal or unclear
        except CaptureError as error:
            if needs_graph:
                raise
            found.failure, found.refusal = error, str(error).partition("\nCheck that")[0]
    if expected is not None and found.graph is not None and found.refusal is None:
        found.refusal = _compare(trials, found.graph, expected) or _lost_in(
            found.graph, trials, expected, for_inference
        )


def _run_model(trials: Trials, found: Examination, is_snapshot: bool) -> Effect | None:
    """A snapshot, such as a file, follows no change, so the model may read or print anything."""
    observer, effect = trials.observer, None
    with trials.undone():
        try:
            generator = torch.get_rng_state()
            effect = trials.run(trials.model, watched=True)
            found.ran_to_its_end = True
            if first := _writes(trials, None):
                snapshot = trials.snapshot()
                trials.run(trials.model, watched=True)
                again = _writes(trials, snapshot)
                found.refusal = _cannot_write((again or first)[0])
                found.is_passing = not again
            found.awaits_a_library = (
                found.is_passing
                and all(write.is_library for write in first)
                and not effect.written
                and torch.equal(generator, torch.get_rng_state())
            )
            if not observer.own_names.isdisjoint(_COMPILING) and found.refusal is None:
                with torch_compat.as_if_exporting(), suppress(Exception), trials.undone():
                    trials.run(trials.model, watched=True)  # The graph will take these branches.
            observer.account_for_code()
        except UnfollowableError as error:
            found.refusal, found.ran_to_its_end = str(error), not observer.was_stopped
        except Exception as error:
            found.refusal = f"the model failed on the example inputs, with {summary(error)}"
            found.is_passing = found.has_failed = True
        if observer.refusal and (trials.reach.unknown or not is_snapshot):
            found.refusal, found.awaits_a_library = observer.refusal, False
            found.is_passing = any(map(nn.parameter.is_lazy, trials.reach.objects))
            found.ran_to_its_end &= not observer.was_stopped
        if not found.is_passing:
            found.written = trials.writes()
    return effect


def _writes(trials: Trials, since: Any) -> list[Write]:
    derived = {(id(vars(each.module)), each.name) for each in derived_in(trials.reach.instances)}
    return [write for write in trials.writes(since) if (id(write.target), write.key) not in derived]


def _cannot_write(write: Write) -> str:
    return f"the model writes to {write.name}, which a graph cannot do"


def _final_reach(trials: Trials, found: Examination, for_inference: bool) -> Reach:
    """Afresh, in the order in which any other process would walk it."""
    observer, reading = trials.observer, trials.observer.reading
    observer.read_settings(for_inference)
    reading.minds_gradients = "requires_grad" in observer.own_names
    written: dict[int, Any] = defaultdict(list)
    for write in found.written:
        written[id(write.target)].append(write.key)
    for each in derived_in(trials.reach.instances):
        written[id(vars(each.module))].append(each.name)
    reach = Reach.of(trials.model, reading, written)
    if trials.reads_numbers or not observer.own_names.isdisjoint(trust.TO_NUMBERS):
        # Export hides the values of parameters and buffers, where their module hands them out.
        module = as_module(trials.model)
        hidden = {*map(id, (*module.parameters(), *module.buffers()))}
        hidden -= guard_of(found.graph).unhidden if found.graph else set()
        reading.numeric = {p for p, t, _ in reach.tensors if id(t) not in hidden and not t.is_meta}
    return Reach.of(trials.model, reading) if reading.numeric else reach


def _capture(trials: Trials, found: Examination) -> GraphModule:
    def on_return(module: nn.Module, args: Any, result: Any) -> Any:
        """A size that the model stores may have equalled what was there, but a symbol does not."""
        for store in trials.reach.stores.values():
            for key in store.rebound() if store.kind is not stores.CACHE else ():
                held = store.kind.read(store.target).get(key)
                if _has_symbols(held if isinstance(held, tuple) else pytree.tree_leaves(held)):
                    found.written.append(Write(store.name(key), store.target, key, False))
                    found.refusal = found.refusal or _cannot_write(found.written[-1])
        return trials.repack(result)

    misses = [(cache, cache.cache_info().misses) for cache in trials.reach.caches]
    try:
        with trials.undone():
            return capture(
                trials.model,
                trials.args,
                trials.kwargs,
                keep_aliases=True,
                keep_gradient_mode=trials.observer.asks_gradient_mode,
                on_return=on_return,
            )
    finally:
        for cache, before in misses:
            if cache.cache_info().misses != before:  # It may hold fake tensors now.
                cache.cache_clear()


def _attach_loose_tensors(graph: GraphModule, reach: Reach) -> str | None:
    """Export detaches a tensor that is no parameter or buffer, which would lose its gradient.

    Returns a refusal if it cannot be told which tensor that was.
    """
    registered, refusal = {*map(id, (*graph.parameters(), *graph.buffers()))}, None
    loose = defaultdict(list)
    for path, tensor, _ in reach.tensors:
        if id(tensor) not in registered:
            loose[stores.memory_of(tensor), tensor.dtype].append((path, tensor))
    for attributes in map(vars, graph.modules()):
        for name, held in attributes.items():
            owners = loose[stores.memory_of(held), held.dtype] if stores.is_strided(held) else []
            if len(owners) == 1:
                attributes[name] = owners[0][1]
            elif any(tensor.requires_grad for _, tensor in owners):
                paths = " and ".join(path for path, _ in owners)
                refusal = f"{paths} share their memory, and a graph would confuse their gradients"
    return refusal


def _has_symbols(values: Collection[Any]) -> bool:
    return any(isinstance(each, torch.SymInt | torch.SymFloat | torch.SymBool) for each in values)


def _compare(trials: Trials, graph: GraphModule, expected: Effect) -> str | None:
    guard: Any = guard_of(graph)
    lost_backward, guard.lost_backward = guard.lost_backward, None
    try:
        with trials.undone():
            differs = difference(expected, trials.run(graph))
    except Exception as error:
        differs = summary(error)
    finally:
        guard.lost_backward = lost_backward
    return differs and f"the captured graph does not match the model on the example: {differs}"


def _lost_in(
    graph: GraphModule, trials: Trials, expected: Effect, for_inference: bool
) -> str | None:
    """What the model does, and its graph does not, though both agree on the example."""
    guard = guard_of(graph)
    if guard.unchecked:
        return f"the model uses a tensor's {guard.unchecked}, which a graph would fix"
    for each in expected.objects:
        if isinstance(each, torch.Tensor) and vars(each) and not isinstance(each, nn.Parameter):
            return "the model returns a tensor with attributes, which a graph would drop"
        if for_inference and getattr(each, "grad_fn", None):
            return "its result records gradients, even under torch.no_grad()"
        if isinstance(each, list | dict | set) and trials.holds(each):
            return f"the model returns a {type(each).__name__} that it holds, and a graph a copy"
    caches = {kind.__name__ for kind in expected.classes if kind.__module__ == _CACHE_MODULE}
    if caches - _CACHES_REBUILT_WHOLE:
        return (
            "the model returns a cache that a graph would not rebuild whole; pass use_cache=False"
        )
    modules = (each for each in trials.reach.instances if isinstance(each, nn.Module))
    has_hooks = any(module._backward_hooks for module in modules) and not guard.lost_backward
    if not for_inference and (guard.loses_tensor_hook or has_hooks):
        return "the model has a backward hook, which a graph drops"
    # Where a graph raises an error, the model answers. But a graph for training cannot undo its
    # writes first, and none runs an op whose result is not used.
    may_miss = any(map(_is_unused, graph.graph.nodes)) or (expected.written and not for_inference)
    if may_miss and trials.observer.catches_errors():
        return "the model catches errors that its graph would not raise, or could not undo"
    return None


def _is_unused(node: Node) -> bool:
    is_op = isinstance(node.target, torch._ops.OpOverload)
    return is_op and not node.users and not node.is_impure()
