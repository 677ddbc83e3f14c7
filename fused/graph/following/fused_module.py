"""Makes the module that `fuse` returns follow its model.

That module is a graph in this process, so its captures are made here, in the call that needs one.
"""

import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.export import ExportedProgram
from torch.fx import GraphModule

from fused.errors import UsageError
from fused.graph.following import follower
from fused.graph.following.derived import Derived, derived_in
from fused.graph.following.examination import Examination, examine
from fused.graph.following.follower import Allowance, FallbackNotices, warn_of
from fused.graph.following.graph_runner import GraphRunner
from fused.graph.following.trial_run import activity
from fused.graph.following.watch import StateWatch
from fused.graph.tracing.capture import Arguments, Keywords, Model, as_module, capture, examples
from fused.graph.tracing.guards import GuardError, KeyOrder, UncoveredError, guard_of

Rewrite = Callable[[GraphModule], object]
_MOST_KEPT = 4


@dataclass(eq=False)
class _Capture:
    watch: StateWatch
    run: Callable[[Any, Any], Any] | None
    refusal: str  # empty if it ends by itself, and so needs no warning
    key_order: KeyOrder
    derived: list[Derived]
    writes: bool  # to tensors that outlive the call


class _FusedFollower:
    def __init__(self, model: Callable[..., Any], rewrite: Rewrite) -> None:
        self.followed_model, self._rewrite = model, rewrite
        self._forward = model.forward if isinstance(model, nn.Module) else model
        self.captures: list[_Capture] = []  # the latest to be used is first
        self._allowance = Allowance(follower.MAX_CAPTURES, follower.SECONDS_TO_REGAIN_A_CAPTURE)
        self._notices, self._lock = FallbackNotices(), threading.RLock()
        self._has_parted = False

    def start(self, args: Any, kwargs: Any) -> tuple[Examination, GraphModule]:
        found = examine(self.followed_model, args, kwargs, needs_graph=True, for_inference=False)
        assert found.graph is not None
        self._module = found.graph
        self._weights = [
            (f"{path}.{key}".lstrip("."), store, key, tensor)
            for path, child in found.graph.named_modules()
            for store in (child._parameters, child._buffers)
            for key, tensor in store.items()
        ]
        first = self._keep(found)
        self.run_first = first.run or self.run_model
        if first.refusal:
            self._notices.warn(first.refusal)
        return found, found.graph

    def _keep(self, found: Examination) -> _Capture:
        graph, run = found.graph, None
        if graph is not None and found.refusal is None:
            run = GraphRunner(graph) if graph is self._module else self._later_runner(graph)
        held = {*map(id, (*graph.parameters(), *graph.buffers()))} if graph else ()
        refusal = "" if found.is_passing else found.refusal or ""
        watch, derived = StateWatch(found.reach, held), derived_in(found.reach.instances)
        writes = bool(found.expected and found.expected.written)
        new = _Capture(watch, run, refusal, found.key_order, derived, writes)
        if not found.has_failed:  # What it would have read after that is unknown.
            # Refusals are cheap to come by again, and must not crowd out the graphs.
            others = sorted(self.captures, key=lambda capture: capture.run is None)
            self.captures = [new, *others][:_MOST_KEPT]
        return new

    def _later_runner(self, graph: GraphModule) -> Callable[[Any, Any], Any]:
        self._rewrite(graph)
        return lambda args, kwargs: (
            self.run_model(args, kwargs) if self._replaced() else graph(*args, **kwargs)
        )

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        cause, may_capture, pending = "", True, self.captures
        while True:
            for kept in pending:
                if change := kept.watch.change():
                    cause = cause or change
                elif kept.run is None:
                    cause, may_capture = kept.refusal, False
                else:
                    try:
                        return self._run(kept, args, kwargs)
                    except UncoveredError as error:
                        if isinstance(error, GuardError) and not error.another_capture_serves:
                            raise
                        cause = str(error)
                        may_capture &= error.another_capture_serves
                    except Exception as error:
                        # A checkpoint ends its second run early, by raising an error of its own.
                        is_stop = type(error).__module__ == "torch.utils.checkpoint"
                        if isinstance(error, UsageError) or kept.writes or is_stop:
                            raise
                        cause, may_capture = "", False  # The model may catch it.
            self._check_parameters()
            if not may_capture:
                break
            # While one thread captures, the model is not itself, so the others wait here.
            with self._lock:
                pending, cause = self._capture_again(args, kwargs, cause)
            may_capture = False
        if cause:
            self._notices.warn(cause)
        return self.run_model(args, kwargs)

    def _run(self, capture: _Capture, args: Any, kwargs: Any) -> Any:
        if capture.key_order.matters:
            capture.key_order.check(args, kwargs)
        result = capture.run(args, kwargs)  # type: ignore[misc]
        for each in capture.derived:
            each.refresh()
        if capture is not self.captures[0]:
            self.captures = sorted(self.captures, key=lambda kept: kept is not capture)
        return result

    def _capture_again(self, args: Any, kwargs: Any, cause: str) -> tuple[list[_Capture], str]:
        if not self._allowance.has_one():
            return [], f"{cause}, and the model has been captured {follower.MAX_CAPTURES} times"
        if _another_thread_runs_a_module():
            return [], f"{cause}, and capturing would disturb a module that another thread runs"
        model = self.followed_model
        if isinstance(model, nn.Module) and getattr(model.forward, "_follower", None) is self:
            self.followed_model = self._forward  # Calling the model would come back here.
        found = examine(self.followed_model, args, kwargs, needs_graph=False, for_inference=False)
        if found.has_failed:  # The model is about to say so.
            return [], ""
        self._allowance.take()
        return [self._keep(found)], cause

    def _replaced(self) -> dict[str, Any]:
        """The weights that were put into the fused module, as by `functional_call`."""
        return {
            name: store[key] for name, store, key, old in self._weights if store[key] is not old
        }

    def run_model(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if replaced := self._replaced():
            return torch.func.functional_call(
                as_module(self.followed_model), replaced, args, kwargs
            )
        return self.followed_model(*args, **kwargs)

    def _check_parameters(self) -> None:
        ours, theirs = (
            {*map(id, module.parameters())}
            for module in (self._module, as_module(self.followed_model))
        )
        if ours != theirs and not (self._has_parted or self._replaced()):
            warn_of(
                "weights have been replaced, so the fused module's parameters() are no longer the "
                "model's; calls use the model's, so train and save those"
            )
            self._has_parted = True

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """A copy of the module is its graph alone."""


def _another_thread_runs_a_module() -> bool:
    """torch.export swaps the weights for fakes, and patches nn.Module for the whole process."""
    for thread, innermost in sys._current_frames().items():
        for frame, _ in traceback.walk_stack(innermost) if thread != threading.get_ident() else ():
            if frame.f_code in (nn.Module._call_impl.__code__, _FusedFollower.run_model.__code__):
                return True
            if frame.f_code is _FusedFollower.call.__code__:
                break  # It waits for the lock, or runs no Python of the model's.
    return False


def capture_and_follow(
    model: Model, args: Arguments, kwargs: Keywords, rewrite: Rewrite
) -> GraphModule:
    """The captured module, not yet rewritten. `rewrite` is for the captures that come after."""
    if isinstance(model, ExportedProgram):
        return capture(model, args, kwargs)
    as_module(model)
    follower = _FusedFollower(model, rewrite)
    found, module = follower.start(*examples(args, kwargs))
    module._forward_pre_hooks.clear()
    guard, refusal = guard_of(module), found.refusal
    watch = None if refusal else follower.captures[0].watch

    def staleness() -> str | None:
        if watch is None:
            return refusal
        return watch.own_change() if is_compiling() else watch.change()

    @wraps(module.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        # Whoever is watching must see what the model reads.
        if is_dynamo_compiling() or activity.is_watching or torch.jit.is_tracing():
            return follower.run_model(args, kwargs)
        if is_compiling():
            return (follower.run_model if staleness() else follower.run_first)(args, kwargs)
        return follower.call(args, kwargs)

    guard.staleness = staleness
    vars(forward)["_follower"] = follower
    vars(module).update(forward=forward, _follower=follower)
    warn_of(guard.fixed_sizes)
    if found.uses_checkpoints:
        warn_of(
            "fused.fuse drops activation checkpointing, so training keeps every activation; "
            "torch.compile(model, backend='fused') keeps it"
        )
    return module
