"""Python's mutable objects, each seen as a dictionary that can be read and put back."""

import enum
import pickle
import random
import types
from collections import deque
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

Contents = dict[Any, Any]
ABSENT = object()
# Compared by value. An equal one may stand in for the one that the capture saw.
PLAIN = (
    *(type(None), bool, int, float, complex, str, bytes, range, enum.Enum, np.generic),
    *(torch.dtype, torch.device),
)


@dataclass(frozen=True)
class Kind:
    read: Callable[[Any], Contents]
    write: Callable[[Any, Contents], object]
    # From the store's path and a key to the path of what is there.
    spell: Callable[[str, Any], str] = lambda path, _: path
    # Whether another container with the same contents serves as well.
    by_value: bool = False


@dataclass(eq=False)
class Store:
    """One object, and what it held before the model's code could reach it."""

    kind: Kind
    path: str
    target: Any
    # The keys that the model can have read, and can have written. None stands for all.
    readable: Collection[Any] | None = None
    writable: Collection[Any] | None = None
    saved: Contents = field(init=False)

    def __post_init__(self) -> None:
        self.saved = self.kind.read(self.target)

    def name(self, key: Any) -> str:
        return self.kind.spell(self.path, key)

    def rebound(self) -> list[Any]:
        """The keys that now hold another object, or none."""
        now, saved = self.kind.read(self.target), self.saved
        keys = [*saved, *(key for key in now if key not in saved)]
        return [
            key
            for key in keys
            if (self.writable is None or key in self.writable)
            and not is_same(saved.get(key, ABSENT), now.get(key, ABSENT))
        ]

    def put_back(self) -> None:
        if keys := self.rebound():
            contents = self.saved
            if self.writable is not None:
                others = {k: v for k, v in self.kind.read(self.target).items() if k not in keys}
                contents = others | {key: self.saved[key] for key in keys if key in self.saved}
            self.kind.write(self.target, contents)


def is_same(old: Any, new: Any) -> bool:
    """Whether no code could tell the two apart, short of asking for their identity."""
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if isinstance(old, tuple):
        return len(old) == len(new) and all(map(is_same, old, new))
    if isinstance(old, float):
        return old.hex() == float(new).hex()
    return isinstance(old, (*PLAIN, types.MethodType)) and bool(old == new)


def _attribute(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)


def _item(path: str, key: Any) -> str:
    return f"{path}[{key!r:.40}]"


def _update(target: dict[Any, Any], contents: Contents) -> None:
    """Never empty on the way, since another thread may be reading it."""
    for key in target.keys() - contents.keys():
        del target[key]
    for key, held in contents.items():
        target[key] = held
    if list(target) != list(contents):
        for key in contents:
            target[key] = target.pop(key)


def _refill(target: Any, contents: Contents) -> None:
    target.clear()
    (target.update if isinstance(target, set) else target.extend)(contents.values())


def _set_attributes(read: Callable[[Any], Contents], base: Any) -> Callable[[Any, Contents], None]:
    def write(target: Any, contents: Contents) -> None:
        now = read(target)
        for key in now.keys() - contents.keys():
            base.__delattr__(target, key)
        for key, held in contents.items():
            if now.get(key, ABSENT) is not held:
                base.__setattr__(target, key, held)

    return write


def _read_class(target: type) -> Contents:
    return dict(vars(target))


def field_names(target: Any) -> Collection[str]:
    """Of the attributes that are in no dictionary."""
    if isinstance(target, types.CellType):
        return ("cell_contents",)
    if isinstance(target, types.FunctionType):
        return ("__code__", "__defaults__", "__kwdefaults__")
    members = (member for base in type(target).__mro__ for member in vars(base).items())
    return [name for name, held in members if isinstance(held, types.MemberDescriptorType)]


def _read_fields(target: Any) -> Contents:
    contents = {}
    for name in field_names(target):
        try:
            contents[name] = object.__getattribute__(target, name)
        except (AttributeError, ValueError):
            continue
    return contents


def _write_array(target: Any, contents: Contents) -> None:
    if target.dtype.hasobject:
        for index, held in contents.items():
            target.flat[index] = held
    else:
        target[...] = np.frombuffer(contents[0], target.dtype).reshape(target.shape)


def _read_array(target: Any) -> Contents:
    return dict(enumerate(target.flat)) if target.dtype.hasobject else {0: target.tobytes()}


def _generator(get: Callable[[Any], Any], put: Callable[[Any, Any], object]) -> Kind:
    return Kind(
        lambda target: {0: pickle.dumps(get(target))},
        lambda target, contents: put(target, pickle.loads(contents[0])),
    )


def memory_of(tensor: Tensor) -> Hashable:
    """Equal for two tensors only if they are the same elements."""
    if not is_strided(tensor):
        return id(tensor)
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()


def is_strided(value: object) -> bool:
    if type(value) not in (Tensor, torch.nn.Parameter):
        return False
    assert isinstance(value, Tensor)
    return value.layout == torch.strided and not value.is_nested


NAMESPACE = Kind(dict, _update, _attribute)
MEMBERS = Kind(dict, _update, _attribute, by_value=True)  # a module's weights or children
DICTIONARY = Kind(dict, _update, _item, by_value=True)
SEQUENCE = Kind(lambda target: dict(enumerate(target)), _refill, _item, by_value=True)
SET = Kind(lambda target: {item: item for item in target}, _refill, by_value=True)
CLASS = Kind(_read_class, _set_attributes(_read_class, type), _attribute)
FIELDS = Kind(_read_fields, _set_attributes(_read_fields, object), _attribute)
CELL = Kind(FIELDS.read, FIELDS.write)
THREAD_LOCAL = Kind(
    lambda target: dict(vars(target)), lambda target, new: _update(vars(target), new), _attribute
)
GRADIENT = Kind(
    lambda target: {"grad": target.grad},
    lambda target, new: setattr(target, "grad", new["grad"]),
    _attribute,
)
ARRAY = Kind(_read_array, _write_array)
CONTAINERS = {dict: DICTIONARY, list: SEQUENCE, deque: SEQUENCE, set: SET, np.ndarray: ARRAY}
GENERATORS = {
    random.Random: _generator(random.Random.getstate, random.Random.setstate),
    np.random.RandomState: _generator(lambda g: g.get_state(), lambda g, state: g.set_state(state)),
    np.random.Generator: _generator(
        lambda g: g.bit_generator.state, lambda g, state: setattr(g.bit_generator, "state", state)
    ),
}
GLOBALS = Kind(dict, _update, _attribute)  # A script rebinds some of these all the time.
