"""What a model's run read, in words that do not depend on the process.

A watch compares objects by identity, which a copy loses. Two models with one description run the
same code on the same state, but for the elements of their tensors, so one graph serves both.
"""

import hashlib
import re
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fused.graph.following import stores
from fused.graph.following.examination import Examination
from fused.graph.following.reach import MEMBERS, is_framework, is_installed, parts_of
from fused.graph.following.stores import Store

_LONGEST = 120
_NAMED = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType)


@dataclass
class Facts:
    # Each is a name for messages, and what is there.
    state: list[tuple[str, str]] = field(default_factory=list)
    # Which of a library's functions run may turn on its own registries, which are not followed.
    # So these count only where both have them.
    library_code: dict[str, set[str]] = field(default_factory=dict)

    def first_difference(self, other: "Facts") -> str | None:
        """The name of what differs."""
        for name, codes in self.library_code.items():
            if codes.isdisjoint(other.library_code.get(name, codes)):
                return name
        if self.state == other.state:
            return None
        # Other code reads other names, so what both have read is the likelier cause.
        shared = dict(self.state).keys() & dict(other.state).keys()
        differing = set(self.state) ^ set(other.state)
        names = [name for name, held in self.state + other.state if (name, held) in differing]
        return min(names, key=lambda name: name not in shared, default="the model")


class Description:
    """`tensors` are in the same order for all models with the same `facts`."""

    def __init__(self, model: object, found: Examination) -> None:
        self.facts = Facts()
        self.tensors: list[Tensor] = []
        self._reach = reach = found.reach
        self._paths: dict[Hashable, str] = {}
        self._pending: deque[tuple[str, Any]] = deque([("model", model)])
        self._unopened: dict[int, list[Store]] = defaultdict(list)
        for store in reach.stores.values():
            if store not in reach.unwatched:
                self._unopened[id(store.target)].append(store)
        # The reach's own order follows hashes, which differ from one process to the next.
        self._drain()
        others = [store for group in self._unopened.values() for store in group]
        for store in sorted(others, key=lambda s: (s.path, _module(s.saved.get("__name__")))):
            self._open(store.path, store.target)
            self._drain()
        self._note_code(code for code in reach.codes if not is_framework(code.co_filename))
        self.facts.state += sorted(_setting(name, read()) for name, read in found.settings)

    def _note_code(self, codes: Iterable[types.CodeType]) -> None:
        own = []
        for code in codes:
            name = f"the code of {code.co_qualname}"
            if is_installed(code.co_filename):
                name += f" in {Path(code.co_filename).name}"
                self.facts.library_code.setdefault(name, set()).add(_label(code))
            else:
                own.append((name, _label(code)))
        self.facts.state += sorted(own)

    def _drain(self) -> None:
        while self._pending:
            path, value = self._pending.popleft()
            if type(value) in weakref.ProxyTypes:
                value = value.__repr__.__self__
            self.facts.state.append((path, self._visit(path, value)))

    def _visit(self, path: str, value: Any) -> str:
        if isinstance(value, stores.PLAIN) or not self._reach.has_entered(value):
            return _label(value)
        if isinstance(value, tuple | frozenset):
            items = value if isinstance(value, tuple) else sorted(value, key=_label)
            self._pending += ((f"{path}[{index}]", item) for index, item in enumerate(items))
            self._open(path, getattr(value, "__dict__", None))
            return f"{_label(type(value))} of {len(value)}"
        if (parts := parts_of(value)) is not None:
            self._pending += ((path, part) for part in parts)
            return _label(value) + str(list(getattr(value, "keywords", ())))
        key = stores.memory_of(value) if isinstance(value, Tensor) else id(value)
        if key in self._paths:
            return f"{_label(value, by_repr=False)}, the same as {self._paths[key]}"
        self._paths[key] = path
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return _label(value)
        has_contents = [self._open(path, target) for target in _holders(value)]
        self._pending += _related(path, value)
        return _label(value, by_repr=not any(has_contents))

    def _open(self, path: str, target: Any) -> bool:
        found = self._unopened.pop(id(target), ())
        for store in found:
            keys = [key for key in store.saved if store.readable is None or key in store.readable]
            if store.kind is stores.SET or not store.kind.by_value:
                keys.sort(key=_label)
            if store.kind.by_value:
                self.facts.state.append((path, _label(tuple(keys))))
            base = "" if store.kind is stores.GLOBALS else path
            for key in keys:
                name = path if key in MEMBERS else store.kind.spell(base, key)
                self._pending.append((name, store.saved[key]))
        return bool(found)


def _holders(value: Any) -> Iterator[Any]:
    """The targets that an object's stores may have."""
    yield value
    if not isinstance(value, type):
        with suppress(AttributeError):
            yield object.__getattribute__(value, "__dict__")
    if isinstance(value, types.FunctionType):
        yield from value.__closure__ or ()


def _related(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, type):
        yield from ((base.__qualname__, base) for base in value.__mro__[1:])
        return
    yield type(value).__qualname__, type(value)
    with suppress(AttributeError, KeyError):
        yield path, object.__getattribute__(value, "__dict__")["followed_model"]


def _setting(name: str, value: object) -> tuple[str, str]:
    """A tensor's elements are a setting, under a path that may vary."""
    return ("a tensor's values" if isinstance(value, str) else name), _label(value)


def _label(value: Any, by_repr: bool = True) -> str:
    if isinstance(value, stores.PLAIN):
        return _shortened(repr(value))
    if isinstance(value, tuple | frozenset):
        items = list(map(_label, value))
        return _shortened(str(items if isinstance(value, tuple) else sorted(items)))
    if isinstance(value, types.CodeType):
        names = value.co_names, value.co_varnames, value.co_freevars
        return _label((value.co_code, value.co_exceptiontable, value.co_consts, names))
    if isinstance(value, _NAMED):
        return f"{_module(getattr(value, '__module__', None))}.{value.__qualname__}"
    if isinstance(value, types.ModuleType):
        return _module(value.__name__)
    kind = _label(type(value))
    if isinstance(value, Tensor):
        layout = (value.shape, value.stride()) if stores.is_strided(value) else value.layout
        return f"{kind} {value.dtype} {layout} {value.device}"
    if isinstance(value, np.ndarray):
        return f"{kind} {value.dtype} {value.shape}"
    # Such as a slice or a pattern, whose contents only C can see.
    is_opaque = isinstance(type(value).__repr__, types.WrapperDescriptorType)
    if by_repr and parts_of(value) is None and (is_opaque or kind.startswith(torch._ops.__name__)):
        return _shortened(_module(re.sub(r" at 0x\w+", "", repr(value))))
    return kind


def _module(name: object) -> str:
    """A worker that multiprocessing spawns has another name for the script."""
    return str(name).replace("__mp_main__", "__main__")


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST:
        return text
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]
