"""Tells, on every call, whether the state that a capture read is still as it was."""

import gc
import operator
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor

from fused import torch_compat
from fused.graph.following import stores
from fused.graph.following.reach import Reach
from fused.graph.following.stores import ABSENT, Contents, Store, is_same
from fused.launch.prefetch import headers, prefetcher

# Entries of modules' dictionaries, each as the id of the dictionary and the key.
Places = Collection[tuple[int, str]]


class Layouts:
    """The shapes and strides of some tensors, which `tensor.data = ...` can change."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._layouts = [(tensor.shape, tensor.stride()) for tensor in tensors]
        self._is_alike = torch_compat.layout_check(*tensors)

    def first_changed(self) -> int | None:
        if self._is_alike(*self._tensors):
            return None
        for index, (tensor, layout) in enumerate(zip(self._tensors, self._layouts, strict=True)):
            if (tensor.shape, tensor.stride()) != layout:
                return index
        # The quick test also minds torch's modes.
        self._is_alike = torch_compat.layout_check(*self._tensors)
        return None


class _ChangedError(Exception):
    pass


@dataclass
class _Signs:
    """What can be checked in bulk. While all of it is as noted here, nothing has changed."""

    dicts: list[dict[Any, Any]] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    dict_contents: list[tuple[Store, Contents]] = field(default_factory=list)
    empty: list[Any] = field(default_factory=list)
    sequences: list[Any] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    items: list[Any] = field(default_factory=list)
    namespaces: list[dict[str, Any]] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)
    owners: list[Any] = field(default_factory=list)
    fields: list[str] = field(default_factory=list)
    field_values: list[Any] = field(default_factory=list)
    prefetch: Callable[[], None] | None = None
    others: list[tuple[Store, Contents]] = field(default_factory=list)

    def add_sequence(self, live: Any, items: Collection[Any]) -> None:
        self.sequences.append(live)
        self.lengths.append(len(items))
        self.items += items


class StateWatch:
    """`replaceable` are the weights that someone else follows, even if they are replaced.

    `ignored` are (store, key) pairs that do not count. `held` are the ids of the tensors that the
    runner holds as such. Of the others it may hold only the memory.
    """

    def __init__(
        self,
        reach: Reach,
        settings: Sequence[tuple[str, Callable[[], object]]],
        replaceable: Places = (),
        ignored: Collection[tuple[Store, Any]] = (),
        held: Collection[int] = (),
    ) -> None:
        self._reach, self._ignored = reach, {*ignored, *reach.derived}
        self._unwatched = reach.unwatched | {store for store, _ in ignored if store.kind.by_value}
        self._settings = [(name, read, read()) for name, read in settings]
        self._modules = [module for _, module in reach.modules]
        self._classes = list(map(type, self._modules))
        self._replaceable = set(replaceable)
        followed = {
            id(held)
            for store in reach.stores.values()
            for key, held in store.saved.items()
            if (id(store.target), key) in self._replaceable
        }
        self._laid_out = [(path, t) for path, t, _ in reach.tensors if id(t) not in followed]
        self._expired = (
            "the model failed on the inputs of its capture" if reach.is_partial else None
        )
        self._layouts = Layouts([tensor for _, tensor in self._laid_out])
        if tensors := [tensor for _, tensor in self._laid_out if id(tensor) not in held]:

            def addresses() -> object:
                return list(map(torch_compat.read_address, tensors))

            self._settings.append(("a weight's memory", addresses, addresses()))
        self._signs: _Signs | None = None

    def expire(self, cause: str) -> None:
        self._expired = cause

    def change(self) -> str | None:
        """What has changed, in words."""
        if self._expired:
            return self._expired
        if self._signs is not None and self._signs.prefetch:
            self._signs.prefetch()
        for name, read, saved in self._settings:
            if read() != saved:
                return f"{name} has changed"
        if list(map(type, self._modules)) != self._classes:
            return "a module's class has changed"
        if self._laid_out and (index := self._layouts.first_changed()) is not None:
            return f"the weight {self._laid_out[index][0]} has another shape or strides"
        if self._signs is not None and self._is_quiet(self._signs):
            return None
        try:
            self._signs = self._compare_all()
        except _ChangedError as changed:
            return str(changed)
        return None

    def _is_quiet(self, signs: _Signs) -> bool:
        versions = list(map(torch_compat.dict_version, signs.dicts))
        if versions != signs.versions:
            pairs = zip(signs.dicts, signs.dict_contents, versions, signs.versions, strict=True)
            if not all(new == old or self._holds(*noted, live) for live, noted, new, old in pairs):
                return False
            signs.versions = versions
        return (
            not any(signs.empty)
            and all(map(operator.is_, map(dict.get, signs.namespaces, signs.names), signs.values))
            and (
                not signs.owners
                or all(
                    map(
                        operator.is_,
                        map(getattr, signs.owners, signs.fields, repeat(ABSENT)),
                        signs.field_values,
                    )
                )
            )
            and (
                not signs.sequences
                or (
                    list(map(len, signs.sequences)) == signs.lengths
                    and all(map(operator.is_, chain.from_iterable(signs.sequences), signs.items))
                )
            )
            and (
                not signs.others
                or all(self._holds(s, noted, s.target) for s, noted in signs.others)
            )
        )

    def _holds(self, store: Store, noted: Contents, live: Any) -> bool:
        now = self._watched(
            store, store.kind.read(store.target if store.kind is stores.CLASS else live)
        )
        return list(now) == list(noted) and all(map(is_same, noted.values(), now.values()))

    def _watched(self, store: Store, contents: Contents) -> Contents:
        return {
            key: held
            for key, held in contents.items()
            if (store.readable is None or key in store.readable)
            and (store, key) not in self._ignored
        }

    def _compare_all(self) -> _Signs:
        signs, done = _Signs(), set[tuple[Store, int]]()
        for store in self._reach.stores.values():
            if not store.kind.by_value:
                self._compare(store, store.target, signs, done)
        for path, root in self._reach.roots:
            self._match(path, root, root, signs, done)
        scattered = (signs.dicts, signs.versions, signs.empty, signs.owners, signs.field_values)
        signs.prefetch = prefetcher(headers(*scattered, self._modules))
        return signs

    def _compare(self, store: Store, live: Any, signs: _Signs, done: set[Any]) -> None:
        if store in self._unwatched or (store, id(live)) in done:
            return
        done.add((store, id(live)))
        saved, now = self._watched(store, store.saved), self._note(store, live, signs)
        for key in (*now, *saved):
            if key not in saved or key not in now:
                event = "added" if key in now else "removed"
                raise _ChangedError(f"{store.name(key)} has been {event}")
        if store.kind in (stores.MEMBERS, stores.DICTIONARY) and list(saved) != list(now):
            raise _ChangedError(f"the order in {store.path} has changed")
        for key, old in saved.items():
            if (id(live), key) not in self._replaceable or not isinstance(now[key], Tensor):
                self._match(store.name(key), old, now[key], signs, done)

    def _match(self, path: str, old: Any, new: Any, signs: _Signs, done: set[Any]) -> None:
        if type(old) is type(new) and isinstance(old, tuple) and len(old) == len(new):
            for pair in zip(old, new, strict=True):
                self._match(path, *pair, signs, done)
        elif type(old) is type(new) and (store := self._reach.store_of(old)):
            self._compare(store, new, signs, done)
        elif not is_same(old, new):
            if isinstance(old, torch.nn.Module | Tensor):
                kind = "weight" if isinstance(old, Tensor) else "module"
                raise _ChangedError(f"the {kind} {path} has been replaced")
            advice = " (by train() or eval())" if path.endswith(".training") else ""
            raise _ChangedError(f"{path} has changed{advice}")

    def _note(self, store: Store, live: Any, signs: _Signs) -> Contents:
        """Add the store's signs, and only then read it, so that no change falls between."""
        is_dict = store.kind in (stores.NAMESPACE, stores.MEMBERS, stores.DICTIONARY, stores.CLASS)
        # Behind a class's read-only view is a dictionary like any other.
        held = gc.get_referents(vars(live))[0] if store.kind is stores.CLASS else live
        version = torch_compat.dict_version(held) if is_dict else 0
        now = self._watched(store, store.kind.read(live))
        if store.kind.by_value and not now:
            signs.empty.append(live)
        elif is_dict:
            signs.dicts.append(held)
            signs.versions.append(version)
            signs.dict_contents.append((store, now))
            if isinstance(live, OrderedDict) and len(now) > 1:  # Reordering keeps its version.
                signs.add_sequence(live, now)
        elif store.kind is stores.GLOBALS:
            for name in store.readable or ():
                if (store, name) not in self._ignored:
                    signs.namespaces.append(live)
                    signs.names.append(name)
                    signs.values.append(now.get(name))
        elif store.kind.by_value:
            signs.add_sequence(live, now.values())
        elif store.kind in (stores.FIELDS, stores.CELL) and len(now) == len(
            stores.field_names(live)
        ):
            signs.owners += [live] * len(now)
            signs.fields += now
            signs.field_values += now.values()
        else:
            signs.others.append((store, now))
        return now
