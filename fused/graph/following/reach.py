"""Finds all the Python state that a model's code can reach, just before the code runs.

Walking everything that a model refers to could take in a whole trainer. So an attribute is followed
only once some code that names it has begun to run. Containers are followed whole.
"""

import argparse
import dataclasses
import dis
import functools
import gc
import io
import logging
import queue
import random
import site
import sys
import sysconfig
import threading
import types
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from fused.graph.following import stores
from fused.graph.following.stores import Kind, Store

MAX_OBJECTS = 200_000
MEMBERS = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# What else every module holds concerns saving and loading, or only qualifies a hook.
_BOOKKEEPING = vars(nn.Module()).keys() - {"training", *MEMBERS, *_HOOKS}
_BOOKKEEPING |= {
    "__annotations__",
    "__dataclass_fields__",
    "__slotnames__",
}  # These only describe a class.
# Each sets one weight from others before every call. The graph computes it too.
_DERIVING_HOOKS = (WeightNorm, SpectralNorm, BasePruningMethod)
_CACHED_FUNCTION = type(functools.cache(len))
_VIEWS: tuple[type, ...] = (
    types.MappingProxyType,
    type({}.keys()),
    type({}.values()),
    type({}.items()),
)
_RECORDS = (dict, list, tuple, set, types.SimpleNamespace, argparse.Namespace, Tensor)
_REFLECTION = frozenset(("getattr", "hasattr", "vars", "__dict__", "attrgetter", "asdict"))
_OURS, _TORCH = (f"{Path(file).parents[up]}/" for file, up in ((__file__, 2), (torch.__file__, 0)))
_STANDARD = (sysconfig.get_path("stdlib") + "/", "<frozen ")
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())


class UnfollowableError(BaseException):
    """Stops a trial run. It is no Exception, which the model's code might catch."""


class _AllBut:
    def __init__(self, excluded: set[str]) -> None:
        self._excluded = excluded

    def __contains__(self, key: object) -> bool:
        return key not in self._excluded


def is_framework(file: str) -> bool:
    is_standard = file.startswith(_STANDARD) and not is_installed(file)
    return is_standard or file.startswith((_TORCH, _OURS)) or file.startswith("<eval_with_key>")


def is_installed(file: str) -> bool:
    return file.startswith(_INSTALLED) or "/site-packages/" in file or "/dist-packages/" in file


def _file_of(kind: type) -> str:
    return getattr(sys.modules.get(kind.__module__), "__file__", None) or ""


def _is_changeable(kind: type) -> bool:
    """A notebook's classes have no file, and neither have the built-in ones."""
    return kind.__module__ != "builtins" and not is_framework(_file_of(kind))


@functools.lru_cache(maxsize=4096)
def _globals_in(code: types.CodeType) -> frozenset[str]:
    return frozenset(op.argval for op in dis.get_instructions(code) if "_GLOBAL" in op.opname)


class Reach:
    def __init__(self, *, is_of_model: bool) -> None:
        """The model's reach has the global state too. The other kind is that of arguments."""
        self.stores: dict[tuple[int, int], Store] = {}
        self.tensors: list[tuple[str, Tensor, Tensor]] = []  # path, tensor, and an alias of it
        self.modules: list[tuple[str, nn.Module]] = []
        self.generators: list[tuple[torch.Generator, Tensor]] = []
        self.roots: list[tuple[str, Any]] = []  # what the stores that count by value hang from
        self.own_names: set[str] = set()  # those in the model's code, and not only in torch's
        self.codes: set[types.CodeType] = set()
        self._names: set[str] = set()
        self._seen: dict[int, Any] = {}
        self._queue: list[tuple[str, Any]] = []
        self._awaiting: dict[Any, list[tuple[str, Any]]] = defaultdict(list)
        self._reflectable: list[Store] = []
        self._model_files: set[str] = set()
        self._is_reflective = False
        self.unwatched: set[Store] = set()  # for the model's writes alone
        self.derived: set[tuple[Store, str]] = set()
        self.caches: list[Any] = []  # from functools
        self.is_partial = False  # whether the model's code was cut short
        self._is_of_model = is_of_model
        if is_of_model:
            for path, draw in (("random", random.random), ("numpy.random", np.random.random)):
                self.add(f"the generator of {path}", draw.__self__)  # type: ignore[attr-defined]
            self.unwatched = set(self.stores.values())
            for name in _HOOKS:
                self.add_root(f"torch's global{name}", getattr(nn.modules.module, f"_global{name}"))

    def add_root(self, path: str, value: Any) -> None:
        self.roots.append((path, value))
        self.add(path, value)

    def add(self, path: str, value: Any) -> None:
        self._queue.append((path, value))
        self._drain()

    def has_entered(self, value: Any) -> bool:
        return id(value) in self._seen

    def store_of(self, container: Any) -> Store | None:
        """Of one that counts by value."""
        kinds = (stores.DICTIONARY, stores.SEQUENCE, stores.SET, stores.MEMBERS)
        found = (self.stores.get((id(container), id(kind))) for kind in kinds)
        return next(filter(None, found), None)

    def on_call(self, frame: types.FrameType, event: str, _: Any) -> None:
        """For `sys.setprofile`."""
        code = frame.f_code
        if event != "call" or code in self.codes:
            return
        self.codes.add(code)
        file = code.co_filename
        # Of our own code, only the layers in ops/ are part of a model.
        if file.startswith((_OURS, f"{_TORCH}_")) and not file.startswith(f"{_OURS}ops/"):
            return
        names = {code.co_name, *code.co_names, *(c for c in code.co_consts if isinstance(c, str))}
        for name in names - self._names:
            self._names.add(name)
            self._queue += self._awaiting.pop(name, ())
        for path, function in self._awaiting.pop(code, ()):
            self._open_function(path, function)
        if not is_framework(file):
            self.own_names |= names
            if not _REFLECTION.isdisjoint(names) and not self._is_reflective:
                self._is_reflective = True
                for store in self._reflectable:
                    self._open_whole(store)
            # A library's helpers keep caches and registries, which must not be put back.
            if self._is_of_model and (file in self._model_files or not is_installed(file)):
                self._open_globals(frame.f_globals, _globals_in(code))
        self._drain()

    def _drain(self) -> None:
        while self._queue:
            path, value = self._queue.pop()
            if type(value) in weakref.ProxyTypes:
                value = value.__repr__.__self__
            if isinstance(value, stores.PLAIN) or id(value) in self._seen:
                continue
            self._seen[id(value)] = value
            if len(self._seen) > MAX_OBJECTS:
                raise UnfollowableError(f"the model reads over {MAX_OBJECTS:,} objects, as {path}")
            self._visit(path, value)

    def _visit(self, path: str, value: Any) -> None:
        if isinstance(value, Tensor):
            if nn.parameter.is_lazy(value):
                self.is_partial = True
                raise UnfollowableError(f"{path} has yet to be initialised by a first call")
            if stores.is_strided(value):
                self.tensors.append((path, value, value.detach()))
            if value.is_leaf and value.requires_grad:
                self.unwatched.add(self._store(stores.GRADIENT, path, value))
        elif isinstance(value, torch.Generator):
            self.generators.append((value, value.get_state()))
        elif isinstance(value, types.FunctionType):
            if value.__code__ in self.codes:
                self._open_function(path, value)
            else:
                self._awaiting[value.__code__].append((path, value))
        elif isinstance(value, types.ModuleType):
            file = vars(value).get("__file__")
            if file and not is_framework(file) and not is_installed(file):
                self._open_by_name(self._store(stores.NAMESPACE, value.__name__, vars(value)))
        elif isinstance(value, type):
            self._queue += (("", base) for base in value.__mro__[1:])
            if issubclass(value, nn.Module):
                self._model_files.add(_file_of(value))
            # nn.Module itself is left out, since every tracer patches it.
            if value is not nn.Module and (issubclass(value, nn.Module) or _is_changeable(value)):
                store = self._store(stores.CLASS, value.__qualname__, value)
                self._open_by_name(store)
                if _is_changeable(value) and not is_installed(_file_of(value)):
                    self._add_reflectable(store)
        elif (parts := parts_of(value)) is not None:
            self.roots += ((path, part) for part in parts)
            self._queue += ((path, part) for part in parts)
        elif not isinstance(value, logging.Logger | io.IOBase):
            self._visit_object(path, value)

    def _visit_object(self, path: str, value: Any) -> None:
        for known, kind in stores.GENERATORS.items():
            if isinstance(value, known):
                self._store(kind, path, value)
                return
        if isinstance(value, Iterator):
            raise UnfollowableError(f"the model may advance the iterator {path}")
        if isinstance(value, queue.SimpleQueue):
            raise UnfollowableError(f"the model may use the queue {path}")
        if isinstance(value, threading.local):
            self._open(self._store(stores.THREAD_LOCAL, path, value))
            self._queue.append(("", type(value)))
            return
        if isinstance(value, _CACHED_FUNCTION):
            self.caches.append(value)
        if isinstance(value, tuple | frozenset):
            self._queue += ((f"{path}[{index}]", item) for index, item in enumerate(value))
        for known, kind in stores.CONTAINERS.items():
            if isinstance(value, known):
                self._open(self._store(kind, path, value))
        is_module, file = isinstance(value, nn.Module), _file_of(type(value))
        if file.startswith(_OURS) and not is_module:
            self._queue.append((path, getattr(value, "followed_model", None)))
        elif is_module or not file.startswith((f"{_TORCH}_", f"{_TORCH}fx")):
            self._queue.append(("", type(value)))
            if hasattr(type(value), "__slots__") and not isinstance(value, tuple):
                self._open_instance(self._store(stores.FIELDS, path, value), False)
            if type(value).__dictoffset__ and type(value) is not OrderedDict:
                namespace = object.__getattribute__(value, "__dict__")
                self._open_instance(self._store(stores.NAMESPACE, path, namespace), is_module)
        if is_module:
            self.modules.append((path, value))

    def _store(self, kind: Kind, path: str, target: Any) -> Store:
        return self.stores.setdefault((id(target), id(kind)), Store(kind, path, target))

    def _open(self, store: Store) -> None:
        self._queue += ((store.name(key), held) for key, held in store.saved.items())

    def _open_by_name(self, store: Store) -> None:
        store.readable = store.writable = self._names
        for key, held in store.saved.items():
            if key not in _BOOKKEEPING and id(held) not in self._seen:
                waiting = self._queue if key in self._names else self._awaiting[key]
                waiting.append((store.name(key), held))

    def _open_instance(self, store: Store, is_module: bool) -> None:
        if is_module:
            for key in MEMBERS:
                self._seen[id(store.saved[key])] = store.saved[key]
                self._open(self._store(stores.MEMBERS, store.path, store.saved[key]))
            self._names.update(MEMBERS, _HOOKS, ["_follower"])  # The last is of our own modules.
            for hook in store.saved["_forward_pre_hooks"].values():
                if isinstance(hook, _DERIVING_HOOKS):
                    self.derived.add((store, getattr(hook, "name", None) or hook._tensor_name))  # type: ignore[union-attr]
        self._open_by_name(store)
        store.writable = None
        self._add_reflectable(store)

    def _add_reflectable(self, store: Store) -> None:
        self._reflectable.append(store)
        if self._is_reflective:
            self._open_whole(store)

    def _open_whole(self, store: Store) -> None:
        """Code that works out an attribute's name can read any.

        Beyond a module's own attributes, only plain data is entered, or it would have no end.
        """
        store.readable = _AllBut(_BOOKKEEPING)  # type: ignore[assignment]
        is_module = "_modules" in store.saved
        for key, held in store.saved.items():
            is_data = isinstance(held, _RECORDS) or dataclasses.is_dataclass(held)
            if key not in _BOOKKEEPING and (
                is_data or (is_module and not isinstance(held, Iterator))
            ):
                self._queue.append((store.name(key), held))

    def _open_function(self, path: str, function: types.FunctionType) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":
                self._open(self._store(stores.CELL, name, cell))
        if not is_framework(code.co_filename) and not is_installed(code.co_filename):
            self._open(self._store(stores.FIELDS, path, function))
            self._open_by_name(self._store(stores.NAMESPACE, path, vars(function)))

    def _open_globals(self, namespace: dict[str, Any], names: frozenset[str]) -> None:
        store = self._store(stores.GLOBALS, "", namespace)
        store.readable = store.writable = names.union(store.readable or ())
        self._queue += ((name, store.saved.get(name)) for name in names)


def parts_of(value: Any) -> list[Any] | None:
    """What a wrapper holds, or None for any other object."""
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, types.BuiltinMethodType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, _VIEWS):
        return gc.get_referents(value)
    if isinstance(value, weakref.ref):
        return [value()]
    return None
