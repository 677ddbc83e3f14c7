"""The tensors and arrays that a callable holds, and keeping them unchanged."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from types import FunctionType, MethodType
from typing import Any

from fused.checking import arrays
from fused.checking.arrays import Array

_DEEPEST, _WIDEST = 4, 100
_MOST_GUARDED_BYTES = 64 << 20


def captured_by(holder: object) -> dict[str, Array]:
    """By name: what it closes over, the globals that it names, and its modules' tensors."""
    found: dict[str, Array] = {}
    seen: dict[int, object] = {}
    level: list[tuple[str, Any]] = [("", holder)]
    for _ in range(_DEEPEST + 1):
        below: list[tuple[str, Any]] = []
        for name, value in level:
            if id(value) not in seen:
                seen[id(value)] = value
                if arrays.is_array(value):
                    found[f"{name} #{len(found) + 1}" if name in found else name] = value
                else:
                    below += _members(name, value)
        level = below
    return found


def _members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.nn.Module):
        # Without the module's own name, so that those of two copies can be paired.
        yield from (*value.named_parameters(), *value.named_buffers())
    elif isinstance(value, partial):
        yield name, value.func
        yield from ((name or f"bound argument {i}", each) for i, each in enumerate(value.args, 1))
        yield from value.keywords.items()
    elif isinstance(value, MethodType):
        yield name, value.__self__
    elif isinstance(value, FunctionType):
        code, scope = value.__code__, value.__globals__
        for variable, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # It is not assigned yet.
                yield variable, cell.cell_contents
        yield from ((each, scope[each]) for each in code.co_names if each in scope)
        parameters = reversed(code.co_varnames[: code.co_argcount])
        yield from zip(parameters, reversed(value.__defaults__ or ()), strict=False)
    elif isinstance(value, Mapping):
        yield from ((f"{name}[{key!r}]", each) for key, each in islice(value.items(), _WIDEST))
    elif type(value) in (list, tuple):
        yield from ((f"{name}[{i}]", each) for i, each in enumerate(value[:_WIDEST]))


class Guard:
    """Holds copies of the smallest, up to a limit, to put them back from."""

    def __init__(self, captured: Mapping[str, Array]) -> None:
        self._saved: dict[str, tuple[Array, Array]] = {}
        room = _MOST_GUARDED_BYTES
        for name, array in sorted(captured.items(), key=lambda item: item[1].nbytes):
            if (room := room - arrays.memory_of(array).nbytes) >= 0:
                self._saved[name] = array, arrays.copy_of(array)

    def release_changed(self) -> None:
        """What the base itself writes to is its state or its buffer, and is meant to change."""
        self._saved = {name: pair for name, pair in self._saved.items() if arrays.is_same(*pair)}

    def restore(self) -> list[str]:
        """The names of those that had changed."""
        changed = [name for name, pair in self._saved.items() if not arrays.is_same(*pair)]
        for array, saved in map(self._saved.__getitem__, changed):
            if arrays.layout_of(array) == arrays.layout_of(saved):
                arrays.write(array, saved)
        return changed
