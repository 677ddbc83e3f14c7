"""Decides who answers each call of one module after `optimize_`: a graph, or its own code."""

import pickle
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fused.errors import UsageError
from fused.graph.following.follower import FallbackNotices, warn_of
from fused.graph.replacing.replacements import Replacements
from fused.runtime.generation.cached_call import CachedCall, caches_among
from fused.runtime.generation.outlines import UnknownCacheError, needs_gradients
from fused.runtime.kernels.precision import Precision
from fused.runtime.serving import background, blueprints, child
from fused.runtime.serving.blueprints import SavedCapture
from fused.runtime.serving.contest import Contest
from fused.runtime.serving.examples import Example
from fused.runtime.serving.following import Miss, Tally
from fused.runtime.serving.forms import Form, FormFollower, as_sizes, ints_in, shape_of
from fused.runtime.serving.state import RuntimeState, refuse_unsupported

MAX_FORMS = 24
# A module's own code is always right. So one that nothing serves is spared most of the checks.
_MISSES_BEFORE_A_REST, _CALLS_IN_A_REST = 12, 31
_GRADIENTS = "the call records gradients; for inference, use torch.no_grad()"
_SLOWER = "its own code is faster on calls of this size"


class _StandIn(Protocol):
    module: nn.Module

    def forward_of(self, module: nn.Module) -> Callable[..., Any]: ...

    def pass_on(self) -> bool: ...


class ModuleServer:
    def __init__(
        self, stand_in: _StandIn, is_part: bool, precision: Precision, replacements: Replacements
    ) -> None:
        self.module, self.is_part, self.precision = stand_in.module, is_part, precision
        self.replacements = replacements
        self.forward = partial(stand_in.forward_of, self.module)
        self._stand_in, self.tally = stand_in, Tally()
        self.followers: dict[Form, FormFollower] = {}
        self.is_retired = self.has_spoken_of_gradients = False
        self._has_parts: bool | None = None
        self._notices = FallbackNotices()
        self._misses = self.calls_to_rest = 0  # The stand-in counts those down.
        self.latest_miss = self.tally.fallbacks, ""  # where it was counted, and under which cause

    def answer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        entered, has_gradients, cached = time.perf_counter(), torch.is_grad_enabled(), None
        if has_gradients and any(p.requires_grad for p in self.module.parameters()):
            self._speak_of_gradients()
            return self._fall_back(_GRADIENTS, args, kwargs)
        if caches := caches_among(args, kwargs):
            if has_gradients and any(needs_gradients(cache) for _, cache in caches):
                return self._fall_back("the cache asks for gradients", args, kwargs)
            try:
                if len(caches) > 1:
                    raise UnknownCacheError("the call has more than one cache")
                cached = CachedCall(args, kwargs, caches[0][0])
            except UnknownCacheError as error:
                cause = str(error)
            if cached is None:
                self._count(cause, is_refusal=True, warns=False)
                return self.forward()(*args, **kwargs)
        sizes: list[int] = []
        shape = shape_of((cached.args, cached.kwargs) if cached else (args, kwargs), sizes)
        follower = self.follower_for(Form(shape, has_gradients, cached.form if cached else None))
        if follower is None:
            return self._fall_back(
                f"the module has been called in more than {MAX_FORMS} ways", args, kwargs
            )
        if follower.surprises or self.replacements.findings.unmatched:
            self._warn_of_surprises(follower)
        size = sum(sizes).bit_length() // 2
        contest = follower.contests.get(size) or follower.contests.setdefault(size, Contest())
        follower.calls_to_go -= 1
        is_bout = contest.calls_to_go <= 0 and follower.calls_to_go < 0
        if contest.is_lost and not is_bout:
            self._note_lasting_miss(self.tally.fallbacks, _SLOWER)
            contest.calls_to_go -= 1 + self.calls_to_rest
            return self.forward()(*args, **kwargs)
        lead_in = time.perf_counter() - entered if is_bout else None
        return self._serve(follower, contest, lead_in, cached, args, kwargs)

    def _serve(
        self,
        follower: FormFollower,
        contest: Contest,
        lead_in: float | None,
        cached: CachedCall | None,
        args: Any,
        kwargs: Any,
    ) -> Any:
        """A bout has a `lead_in`: the seconds it took to get here, which count for the graph."""
        start, given = lead_in is not None and time.thread_time(), (args, kwargs)
        if lead_in is not None and contest.graph_seconds is not None:
            result = self._fall_back("its own code is being timed", args, kwargs)
            follower.note_bout(contest, contest.graph_seconds or 0, time.thread_time() - start)
            return result
        if cached is not None:
            if cause := _obstacle(cached.args, cached.kwargs):
                return self._fall_back(cause, args, kwargs)
            if miss := follower.standing_refusal():
                return self._missed(follower, miss, given, args, kwargs)
            given = cached.arguments()
        elif follower.free_ints:
            follower, given = self._with_free_ints(follower, args, kwargs)
        if type(result := follower.attempt(*given)) is Miss:
            if cached is None and result.needs_a_job and self._frees_more(follower, args, kwargs):
                return self.answer(args, kwargs)
            return self._missed(follower, result, given, args, kwargs)
        if cached is not None:
            result = cached.finish(result)
        contest.calls_to_go -= 1
        if lead_in is not None:
            self._time_the_model(follower, contest, lead_in + time.thread_time() - start, given)
        return result

    def _time_the_model(
        self, follower: FormFollower, contest: Contest, seconds: float, given: Any
    ) -> None:
        """The capture held, so the model's code does only what the graph did."""
        if not all(state.is_repeatable for state in follower.states()):
            contest.graph_seconds = seconds  # The model takes the next call.
            return
        start = time.thread_time()
        follower.run_aside(*given)
        follower.note_bout(contest, seconds, time.thread_time() - start)

    def _with_free_ints(
        self, plain: FormFollower, args: Any, kwargs: Any
    ) -> tuple[FormFollower, Any]:
        places, ints = plain.free_ints, ints_in(args, kwargs)
        if all(place in ints for place in places):
            free = self.follower_for(plain.form._replace(free_ints=places))
            if free is not None and not free.has_failed_to_free:
                return free, as_sizes(places, args, kwargs)
        return plain, (args, kwargs)

    def _frees_more(self, follower: FormFollower, args: Any, kwargs: Any) -> bool:
        """An int argument is fixed in a graph until it is seen to vary."""
        plain, ints = self.followers[follower.form._replace(free_ints=())], ints_in(args, kwargs)
        if plain.first_ints is None:
            plain.first_ints = ints
        varying = (p for p, n in ints.items() if plain.first_ints.get(p, n) != n)
        more = tuple(place for place in varying if place not in plain.free_ints)
        plain.free_ints += more
        return bool(more)

    def _missed(
        self, follower: FormFollower, miss: Miss, given: Any, args: Any, kwargs: Any
    ) -> Any:
        if not miss.is_refusal and (obstacle := _obstacle(args, kwargs)):
            return self._fall_back(obstacle, args, kwargs)
        if cause := follower.lasting_cause(miss):
            self._count(cause, miss.is_refusal or miss.needs_a_job, warns=miss.error is None)
        else:
            self.tally.waiting, self._misses = self.tally.waiting + 1, 0
        if not miss.needs_a_job and miss.error is None:
            return self.forward()(*args, **kwargs)
        ours = {*map(id, given[1].values())} - {*map(id, kwargs.values())}
        return follower.fall_back(
            miss, Example(*given), partial(self.forward(), *args, **kwargs), ours
        )

    def _warn_of_surprises(self, follower: FormFollower) -> None:
        while follower.surprises:
            warn_of(follower.surprises.pop())
        if background.is_idle() and not child.is_this_process:
            self.replacements.warn_of_the_unmatched()

    def _count(self, cause: str, is_refusal: bool, warns: bool) -> None:
        if is_refusal and (self.pass_on() if self._has_parts is None else self._has_parts):
            self._note_lasting_miss(self.tally.passed_on, cause)
            return
        if is_refusal:
            self._note_lasting_miss(self.tally.fallbacks, cause)
        else:
            self.tally.count_fallback(cause)
        if warns and not self.is_part:  # A deep model would say the same of every layer.
            self._notices.warn(cause)

    def _note_lasting_miss(self, causes: Counter[str], cause: str) -> None:
        self.latest_miss = causes, self.tally.count(causes, cause)
        self._misses += 1
        if self._misses >= _MISSES_BEFORE_A_REST and not (
            any(each.may_serve() for each in self.followers.copy().values())
            or background.count(self.module)
        ):
            self.calls_to_rest = _CALLS_IN_A_REST

    def _fall_back(self, cause: str, args: Any, kwargs: Any) -> Any:
        self.tally.count_fallback(cause)
        return self.forward()(*args, **kwargs)

    def _speak_of_gradients(self) -> None:
        if not (
            self.has_spoken_of_gradients or self.is_part or self.module.training or self.followers
        ):
            for module in self.module.modules():
                if server := getattr(vars(module).get("forward"), "server", None):
                    server.has_spoken_of_gradients = True
            warn_of(f"nothing is served, since {_GRADIENTS}")

    def pass_on(self) -> bool:
        self._has_parts = not self.is_retired and self._stand_in.pass_on()
        return self._has_parts

    def follower_for(self, form: Form) -> FormFollower | None:
        follower = self.followers.get(form)
        if follower is None and len(self.followers) < MAX_FORMS:
            follower = self.followers.setdefault(form, FormFollower(self, form))
        return follower

    def states(self) -> list[RuntimeState]:
        return [state for each in self.followers.copy().values() for state in each.states()]

    def retire(self) -> None:
        self.is_retired = True
        background.cancel({id(self.module)})

    def saved(self) -> list[SavedCapture]:
        captures = []
        for form, follower in self.followers.copy().items():
            with suppress(pickle.PicklingError, AttributeError):  # An argument of a local class.
                own = (capture.blueprint for capture in follower.captures)
                captures += blueprints.saved(own, form)
        return captures

    def inherit(self, captures: list[Any]) -> None:
        for form, blueprint in blueprints.opened(captures):
            if follower := self.follower_for(form):
                follower.add(blueprint)
            if form.free_ints and (plain := self.follower_for(form._replace(free_ints=()))):
                plain.free_ints = form.free_ints


def _obstacle(args: Any, kwargs: Any) -> str | None:
    try:
        refuse_unsupported([*_tensors(args), *_tensors(kwargs)])
    except UsageError as error:
        return str(error).partition(";")[0]
    return None


def _tensors(given: Any) -> Iterator[Tensor]:
    if isinstance(given, Tensor):
        yield given
    elif isinstance(given, dict | list | tuple):
        for item in given.values() if isinstance(given, dict) else given:
            yield from _tensors(item)
