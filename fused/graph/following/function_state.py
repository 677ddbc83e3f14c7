"""Finds what a kernel's function reads beside its arguments, as is done for a model."""

import copy
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any, Generic, TypeVar

from fused.graph.following import trust
from fused.graph.following.observer import Observer
from fused.graph.following.reach import Reach, Reading
from fused.graph.following.watch import StateWatch

_Result = TypeVar("_Result")
# An observer patches built-ins for the whole process.
_observing = threading.RLock()


@dataclass(frozen=True)
class State:
    """All that some runs of a function have read."""

    watch: StateWatch
    reading: Reading
    codes: frozenset[CodeType]
    own_names: frozenset[str]


@dataclass(frozen=True)
class Observation(Generic[_Result]):
    result: _Result
    own_names: Collection[str]
    state: State | None = None
    refusal: str | None = None  # why there is no state


class _Unwalked(Reach):
    """For a run that is expected to read nothing new. Walking takes far longer than the run."""

    def add(self, path: str, value: Any) -> None:
        pass

    def add_globals(self, namespace: dict[str, Any]) -> None:
        pass


def observe(
    function: Callable[..., Any],
    objects: Sequence[Any],
    run: Callable[[Observer], _Result],
    known: State | None,
) -> Observation[_Result]:
    """`run` calls the function under the observer. `objects` are arguments that have state."""
    with _observing:
        if known is None or known.watch.change():
            return _walk(function, objects, run, Reading(minds_gradients=True), None)
        reading = copy.deepcopy(known.reading)
        observer = Observer(reading, (_Unwalked(reading),), stops=False)
        result = run(observer)
        observer.read_settings(for_inference=True)
        is_known = known.codes >= observer.codes.keys() and known.own_names >= observer.own_names
        if is_known and reading == known.reading and not (observer.refusal or known.watch.change()):
            return Observation(result, known.own_names, known)
        return _walk(function, objects, run, reading, known)


def _walk(
    function: Callable[..., Any],
    objects: Sequence[Any],
    run: Callable[[Observer], _Result],
    reading: Reading,
    earlier: State | None,
) -> Observation[_Result]:
    reach = Reach(reading, grows=True)
    reach.add_model(function)
    reach.add("an argument", tuple(objects))
    observer = Observer(reading, (reach,), stops=False)
    result = run(observer)
    observer.account_for_code()
    names = frozenset(observer.own_names).union(earlier.own_names if earlier else ())
    if refusal := _why_not_followed(observer, reach):
        return Observation(result, names, refusal=refusal)
    observer.read_settings(for_inference=True)
    final = Reach.of(function, reading)
    final.add("an argument", tuple(objects))
    codes = frozenset(observer.codes).union(earlier.codes if earlier else ())
    return Observation(result, names, State(StateWatch(final), reading, codes, names))


def _why_not_followed(observer: Observer, reach: Reach) -> str | None:
    if observer.refusal:
        return observer.refusal.replace("the model", "it", 1).partition(", which a graph")[0]
    for store in reach.stores.values():
        for key in store.rebound():
            return f"it writes to {store.name(key)}"
    if reach.tensors and not trust.TO_NUMBERS.isdisjoint(observer.own_names):
        return "it may turn a tensor that it closes over into numbers"
    return None
