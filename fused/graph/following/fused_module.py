"""Makes the module that `fuse` returns follow its model.

That module is a graph in this process, so its captures are made here, in the call that needs one.
"""

import itertools
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.export import ExportedProgram
from torch.fx import GraphModule

from fused.errors import UsageError
from fused.graph.following import follower, signs
from fused.graph.following.bare_graphs import is_plain
from fused.graph.following.derived import Derived, derived_in
from fused.graph.following.entrance import Entrance
from fused.graph.following.examination import Examination, examine
from fused.graph.following.follower import Allowance, FallbackNotices, warn_of
from fused.graph.following.graph_runner import GraphRunner
from fused.graph.following.preference import Preference, Side
from fused.graph.following.signs import Signs
from fused.graph.following.trial_run import activity
from fused.graph.following.watch import StateWatch
from fused.graph.matching.driver import Outcome, graphs
from fused.graph.nodes.values import UserKernel
from fused.graph.tracing.capture import Arguments, Keywords, Model, as_module, capture, examples
from fused.graph.tracing.guards import GuardError, KeyOrder, UncoveredError, guard_of

Rewrite = Callable[[GraphModule], Outcome]
_MOST_KEPT = 4
# Once the model has had to answer so often, it is checked for changes only so many seconds apart.
_FALLBACKS_TO_SETTLE, _SECONDS_BETWEEN_CHECKS = 64, 0.01


@dataclass(eq=False)
class _Capture:
    watch: StateWatch
    runner: GraphRunner | None
    refusal: str  # empty if it ends by itself, and so needs no warning
    key_order: KeyOrder
    derived: list[Derived]
    writes: bool  # to tensors that outlive the call
    preference: Preference = field(default_factory=Preference)
    timed_code: object = None  # A graph that has since been edited is no longer the model's equal.

    def refreshing(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = run(*args, **kwargs)
        for each in self.derived:
            each.refresh()
        return result

    def must_raise(self, error: Exception) -> bool:
        """If not, the model gets the call, and may catch the error."""
        # A checkpoint ends its second run early, by raising an error of its own.
        is_stop = type(error).__module__ == "torch.utils.checkpoint"
        return isinstance(error, UsageError) or self.writes or is_stop


class _FusedFollower:
    def __init__(self, model: Callable[..., Any], rewrite: Rewrite) -> None:
        self.followed_model, self._rewrite = model, rewrite
        self._forward = model.forward if isinstance(model, nn.Module) else model
        self.captures: list[_Capture] = []  # the latest to be used is first
        self._allowance = Allowance(follower.MAX_CAPTURES, follower.SECONDS_TO_REGAIN_A_CAPTURE)
        self._notices, self._lock = FallbackNotices(), threading.RLock()
        self._has_parted, self._fallbacks = False, 0
        self._hold = signs.checker()
        self.entrance: Entrance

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
        self._of_weights = signs.joined(signs.entry(*weight[1:]) for weight in self._weights)
        self.first = self._keep(found)
        self.run_first = self.first.runner or self.run_model
        if self.first.refusal:
            self._notices.warn(self.first.refusal)
        return found, found.graph

    def _keep(self, found: Examination) -> _Capture:
        graph = found.graph
        runner = GraphRunner(graph) if graph is not None and found.refusal is None else None
        held = {*map(id, (*graph.parameters(), *graph.buffers()))} if graph else ()
        refusal = "" if found.is_passing else found.refusal or ""
        watch, derived = StateWatch(found.reach, held), derived_in(found.reach.instances)
        writes = bool(found.expected and found.expected.written)
        new = _Capture(watch, runner, refusal, found.key_order, derived, writes)
        if graph is not None and graph is not self._module and runner:
            # No backward pass, since the call may be inside a checkpoint.
            self.choose(new, found, self._rewrite(graph), trains=False)
        if not found.has_failed:  # What it would have read after that is unknown.
            # Refusals are cheap to come by again, and must not crowd out the graphs.
            others = sorted(self.captures, key=lambda capture: capture.runner is None)
            self.captures = [new, *others][:_MOST_KEPT]
        return new

    def choose(self, capture: _Capture, found: Examination, outcome: Outcome, trains: bool) -> None:
        """Find out which calls the model's own code answers faster than the rewritten graph."""
        if (
            (runner := capture.runner) is None
            or found.graph is None
            or _has_own_kernel(found.graph)
        ):
            return

        def sides(args: Any, kwargs: Any) -> tuple[Side, Side] | None:
            if capture.watch.change() or not (passed := runner.pass_guard(args, kwargs)):
                return None
            graph = partial(capture.refreshing, passed[0]) if capture.derived else passed[0]
            return self._after(capture.watch.signs, graph), self._after((), self.followed_model)

        capture.preference, capture.timed_code = Preference(bool(outcome.fusions)), runner.code
        if not capture.writes and self._hold(self._of_weights):
            capture.preference.measure(sides, found.reach, *found.example, trains)

    def _after(self, checked: Signs, answer: Callable[..., Any]) -> Side:
        """As the entrance calls it."""
        return lambda *args, **kwargs: (self._hold(checked), answer(*args, **kwargs))

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        cause, may_capture, pending = "", True, self.captures
        while True:
            for kept in pending:
                if change := kept.watch.change():
                    cause = cause or change
                elif kept.runner is None:
                    cause, may_capture = kept.refusal, False
                else:
                    try:
                        return self._run(kept, kept.runner, args, kwargs)
                    except UncoveredError as error:
                        if isinstance(error, GuardError) and not error.another_capture_serves:
                            raise
                        cause = str(error)
                        may_capture &= error.another_capture_serves
                    except Exception as error:
                        if kept.must_raise(error):
                            raise
                        cause, may_capture = "", False
            self._check_parameters()
            if not may_capture:
                break
            # While one thread captures, the model is not itself, so the others wait here.
            with self._lock:
                pending, cause = self._capture_again(args, kwargs, cause)
            may_capture = False
        if not cause:
            return self.run_model(args, kwargs)
        self._notices.warn(cause)
        return self._fall_back(args, kwargs)

    def _run(self, capture: _Capture, runner: GraphRunner, args: Any, kwargs: Any) -> Any:
        key = self.entrance.key_of(args, kwargs)
        answer = self.entrance.answer_for(key, (capture, runner.code)) if key else None
        if answer is None and capture.key_order.matters:
            capture.key_order.check(args, kwargs)
        is_intact = answer is not None or self._hold(self._of_weights)
        if answer is None and key and is_intact:
            answer = self._admit(key, capture, runner, args, kwargs)
        if answer is not None:
            result = answer(*args, **kwargs)
        elif is_intact or capture is self.first:
            result = capture.refreshing(runner, args, kwargs)
        else:
            result = self.run_model(args, kwargs)
        if capture is not self.captures[0]:
            self.captures = sorted(self.captures, key=lambda kept: kept is not capture)
        return result

    def _admit(
        self, key: bytes, capture: _Capture, runner: GraphRunner, args: Any, kwargs: Any
    ) -> Callable[..., Any] | None:
        """Put the call through the guard, and let those like it skip that from now on."""
        owner = capture, runner.code  # The graph may be edited.
        if (passed := runner.pass_guard(args, kwargs)) is None:
            return None
        answer, own = passed[0], [passed[1], self._of_weights]
        if runner.code is capture.timed_code and capture.preference.takes_the_model(args, kwargs):
            answer = self.followed_model  # It cannot be stale, but may part with our parameters.
            self.entrance.admit(key, answer, [*own, capture.watch.signs_of_members()], owner)
        else:
            answer = partial(capture.refreshing, answer) if capture.derived else answer
            recover = partial(self._recover, capture)
            self.entrance.admit(key, answer, own, owner, capture.watch.signs, recover)
        return answer

    def _recover(self, capture: _Capture, error: Exception, args: Any, kwargs: Any) -> Any:
        if capture.must_raise(error):
            raise error
        return self.run_model(args, kwargs or {})

    def _fall_back(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._fallbacks += 1
        if self._fallbacks < _FALLBACKS_TO_SETTLE or not (
            key := self.entrance.key_of(args, kwargs)
        ):
            return self.run_model(args, kwargs)
        start = time.perf_counter()
        result = self.run_model(args, kwargs)
        calls = int(_SECONDS_BETWEEN_CHECKS / max(time.perf_counter() - start, 1e-6))
        countdown = signs.answer(itertools.repeat(None, calls).__next__, None)
        self.entrance.admit(key, self.followed_model, [self._of_weights, countdown])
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
        self.entrance.clear()  # It must not keep a dropped capture's weights alive.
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


def _has_own_kernel(module: GraphModule) -> bool:
    """Whoever gave one wants it called."""
    return any(isinstance(n.target, UserKernel) for g in graphs(module) for n in g.graph.nodes)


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
) -> tuple[GraphModule, Callable[[Outcome], None]]:
    """The captured module, not yet rewritten, and what makes its calls quick once it is.

    `rewrite` is for the captures that come after.
    """
    if isinstance(model, ExportedProgram):
        return capture(model, args, kwargs), lambda _: None
    as_module(model)
    follower = _FusedFollower(model, rewrite)
    found, module = follower.start(*examples(args, kwargs))
    module._forward_pre_hooks.clear()
    if is_plain(module._in_spec):  # Export's hook tidies up after modules that were inputs.
        module._forward_hooks.clear()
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

    def finish(outcome: Outcome) -> None:
        follower.choose(follower.first, found, outcome, torch.is_grad_enabled())
        follower.entrance.open()

    guard.staleness, follower.entrance = staleness, Entrance(module, forward)
    vars(forward)["_follower"] = follower
    vars(module).update(forward=forward, _follower=follower)
    warn_of(guard.fixed_sizes)
    if found.uses_checkpoints:
        warn_of(
            "fused.fuse drops activation checkpointing, so training keeps every activation; "
            "torch.compile(model, backend='fused') keeps it"
        )
    return module, finish
