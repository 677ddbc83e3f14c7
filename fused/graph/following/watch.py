"""Tells, on every call, whether the state that a capture read is still as it was."""

import operator
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from fused import torch_compat
from fused.graph.following import signs, stores
from fused.graph.following.reach import Reach
from fused.graph.following.signs import Signs
from fused.graph.following.stores import ABSENT, Contents, Store, is_same

_BUILT_IN = (dict, OrderedDict, list, set, deque)
_DEEPEST = 8  # of containers that stand in for equal ones


class Layouts:
    """The shapes, strides and memory of some tensors, which `tensor.data = ...` can change."""

    def __init__(
        self, tensors: Sequence[tuple[str, Tensor, Tensor]], held: Collection[int]
    ) -> None:
        self._entries = tensors  # The aliases keep the memory alive, so no address is used again.
        self._is_placed = [id(tensor) not in held for _, tensor, _ in tensors]
        self._layouts = [(alias.shape, alias.stride(), alias.dtype) for *_, alias in tensors]
        self._addresses = [
            is_placed and torch_compat.read_address(alias)
            for (*_, alias), is_placed in zip(tensors, self._is_placed, strict=True)
        ]
        self._hold = signs.checker()
        self.signs = signs.NEVER

    def change(self) -> str | None:
        if self._hold(self.signs):
            return None
        tensors = (tensor for _, tensor, _ in self._entries)
        now = signs.joined(map(signs.layout, tensors, self._is_placed))
        for (path, tensor, _), (shape, strides, dtype), address, is_placed in zip(
            self._entries, self._layouts, self._addresses, self._is_placed, strict=True
        ):
            if is_placed and torch_compat.read_address(tensor) != address:
                return "a weight's memory has changed"
            is_cast = is_placed and tensor.dtype != dtype
            if (tensor.shape, tensor.stride()) != (shape, strides) or is_cast:
                return f"the weight {path} has another shape or strides"
        self.signs = now
        return None


def _signs_of(store: Store, now: Contents, names: Collection[str]) -> Iterable[Signs]:
    if store.kind.by_value:
        return [signs.items(store.target, now if store.kind.is_dict else now.values())]
    sign = signs.entry if store.kind.is_dict else signs.field
    return (sign(store.target, name, now.get(name, ABSENT)) for name in names)


class StateWatch:
    """`held` are the ids of the tensors that the runner holds as such, and not by their memory.

    While `signs` hold, nothing has changed. A closer look that finds no change refills that list.
    """

    def __init__(self, reach: Reach, held: Collection[int] = ()) -> None:
        reading = reach.reading
        self._noted = {s: _watched(s, s.saved) for s in reach.stores.values()}
        self._containers = {id(s.target): s for s in self._noted if s.kind.by_value}
        self._versioned: list[Store] = []
        self._signed: list[tuple[Store, Collection[str]]] = []
        self._polled: tuple[Store, ...] = ()
        for store in self._noted:
            store.saved = {}  # The rest of it may be large, or a request's.
            if store.may_be_read is not stores.never:
                self._choose_signs(store, reading.variables)
        self._dicts = [store.target for store in self._versioned]
        self._versions = [store.version for store in self._versioned]
        self._culprit: Store | None = None
        self._instances, self._classes = reach.instances, list(map(type, reach.instances))
        self._layouts = Layouts(reach.tensors, held)
        self._settings: list[tuple[str, Callable[[], object], object]] = [
            (f"torch's answer to {name}()", getattr(torch._C, name), value)
            for name, value in reading.settings.items()
        ]
        if reading.minds_gradients:
            tensors = [each for each in reach.objects if isinstance(each, Tensor)]

            def flags() -> object:
                return list(map(operator.attrgetter("requires_grad"), tensors))

            self._settings.append(("a tensor's requires_grad", flags, flags()))
        self._hold = signs.checker()
        self._of_settings = signs.joined(signs.answer(ask, was) for _, ask, was in self._settings)
        self._of_classes = signs.joined(map(signs.kind, self._instances, self._classes))
        self._of_versions = signs.versions(self._dicts, self._versions)
        self._of_signed = signs.NEVER
        self.signs: list[Signs] = [signs.NEVER]
        self._compare_signed()

    def _choose_signs(self, store: Store, variables: dict[str, set[str]]) -> None:
        kind, noted = store.kind, self._noted[store]
        if kind is stores.VARIABLES and not store.is_library:  # A script keeps rebinding others.
            names = variables.get(stores.module_name(store.target), ())
            self._signed.append((store, list(filter(store.may_be_read, names))))
        elif kind.by_value and not noted and type(store.target) in _BUILT_IN:
            self._signed.append((store, ()))
        elif kind.is_dict:
            self._versioned.append(store)
            if isinstance(store.target, OrderedDict) and len(noted) > 1:  # Order has no version.
                self._signed.append((store, ()))
        elif kind.by_value and type(store.target) in _BUILT_IN:
            self._signed.append((store, ()))
        elif kind in (stores.FIELDS, stores.CELL):
            fields = filter(store.may_be_read, stores.field_names(store.target))
            self._signed.append((store, list(fields)))
        else:
            self._polled += (store,)

    def change(self) -> str | None:
        """What has changed, in words."""
        if self._hold(self.signs):
            return None
        if self._culprit is not None:
            if cause := self._first_change([self._culprit]):
                return cause
            self._culprit = None
        for name, read, saved in self._settings:
            if read() != saved:
                return f"{name} has changed"
        if not self._hold(self._of_classes):
            return "an object's class has changed"
        cause = self._compare_versioned() or self._compare_signed() or self._poll()
        if cause := cause or self._layouts.change():
            return cause
        parts = [self._of_settings, self._of_classes, self._of_versions, self._of_signed]
        # Last, since those may rest on a store that is polled from now on.
        polled = self._polled and signs.answer(partial(StateWatch._poll, weakref.proxy(self)), None)
        self.signs[:] = *parts, self._layouts.signs, polled
        return None

    def signs_of_members(self) -> Signs:
        """That the model has the modules and weights that it has now."""
        members = [s.target for s in self._noted if s.kind is stores.MEMBERS]
        return signs.versions(members, map(torch_compat.dict_version, members))

    def own_change(self) -> str | None:
        """For use under a tracer, which patches torch, and swaps the weights for fakes."""
        own = (s for s in self._noted if not s.is_library and s.kind is not stores.MEMBERS)
        return self._first_change(own)

    def _first_change(self, suspects: Iterable[Store]) -> str | None:
        for store in suspects:
            if cause := self._difference(store, store.kind.read(store.target), store):
                self._culprit = store
                return cause
        return None

    def _poll(self) -> str | None:
        return self._first_change(self._polled)

    def _compare_versioned(self) -> str | None:
        if self._hold(self._of_versions):
            return None
        versions = list(map(torch_compat.dict_version, self._dicts))
        moved = compress(self._versioned, map(operator.ne, versions, self._versions))
        if cause := self._first_change(moved):
            return cause
        self._versions, self._of_versions = versions, signs.versions(self._dicts, versions)
        return None

    def _compare_signed(self) -> str | None:
        if self._hold(self._of_signed):
            return None
        found: list[Signs] = []
        for store, names in self._signed:
            now = store.kind.read(store.target)
            if cause := self._difference(store, now, store):
                self._culprit = store
                return cause
            found += _signs_of(store, now, names)
        self._of_signed = signs.joined(found)
        return None

    def _difference(self, store: Store, now: Contents, root: Store, depth: int = 0) -> str | None:
        was, now = self._noted[store], _watched(store, now)
        if was.keys() != now.keys():
            key = next(iter(was.keys() ^ now.keys()))
            return f"{store.name(key)} has been {'added' if key in now else 'removed'}"
        if store.kind.is_dict and store.kind.by_value and list(was) != list(now):
            return f"the order in {store.path} has changed"
        for key, old in was.items():
            if is_same(old, new := now[key]):
                continue
            inner = self._containers.get(id(old))
            if inner is None or type(new) is not type(old) or depth == _DEEPEST:
                return _worded(store.name(key), old)
            if cause := self._difference(inner, inner.kind.read(new), root, depth + 1):
                return cause
            if root not in self._polled:  # An equal container serves, but it has no signs.
                self._polled += (root,)
        return None


def _watched(store: Store, contents: Contents) -> Contents:
    return {key: held for key, held in contents.items() if store.may_be_read(key)}


def _worded(path: str, old: Any) -> str:
    if isinstance(old, torch.nn.Module | Tensor):
        return f"the {'weight' if isinstance(old, Tensor) else 'module'} {path} has been replaced"
    return f"{path} has changed{' (by train() or eval())' if path.endswith('.training') else ''}"
