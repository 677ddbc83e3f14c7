"""A copy of what a callable returned: tensors, arrays, numbers, or nests of them."""

import dataclasses
import inspect
import numbers
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fused.checking.check import Check

_DEEPEST, _MOST_PARTS = 20, 100_000


class IncomparableError(Exception):
    """Its text completes "it returns ..."."""


@dataclass(frozen=True)
class Part:
    """A copy of one array of a result, since the next call may write over the original."""

    values: NDArray[Any]
    dtype: str
    wrapper: str = ""  # the class around it, if that runs code of its own when it is read

    @property
    def is_numeric(self) -> bool:
        return self.values.dtype.kind in "biufc"


@dataclass(frozen=True)
class Outcome:
    check: Check
    why: str = ""
    is_gross: bool = False  # no closer look at rounding could change it


class Labelled(dict[str, object]):
    """Parts of a result under the names that a message should use for them."""


Parts = dict[str, Part | None]


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def parts_of(result: object) -> Parts:
    parts: Parts = {}
    for label, each in result.items() if isinstance(result, Labelled) else [("result", result)]:
        _collect(each, label, parts, 0)
    if not any(parts.values()):
        raise IncomparableError("nothing")
    return parts


def _collect(value: Any, label: str, parts: Parts, depth: int, wrapper: str = "") -> None:
    if depth > _DEEPEST or len(parts) > _MOST_PARTS:
        raise IncomparableError(f"over {_MOST_PARTS:,} parts, or nests over {_DEEPEST} deep")
    wrapper = wrapper or (type(value).__name__ if _runs_code_when_read(value) else "")
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        for key, each in value.items():
            _collect(each, f"{label}[{key!r}]", parts, depth + 1, wrapper)
    elif isinstance(value, list | tuple) and not all(map(_is_scalar, value)):
        for i, each in enumerate(value):
            _collect(each, f"{label}[{i}]" if len(value) > 1 else label, parts, depth + 1, wrapper)
    else:
        parts[label] = None if value is None else dataclasses.replace(_part(value), wrapper=wrapper)


def _runs_code_when_read(value: object) -> bool:
    kind = type(value)
    if is_tensor(value):
        torch = sys.modules["torch"]
        return kind not in (torch.Tensor, torch.nn.Parameter)
    if dataclasses.is_dataclass(value):
        members = (getattr(kind, field.name, None) for field in dataclasses.fields(value))
        has_property = any(isinstance(each, property) for each in members)
        return has_property or inspect.isfunction(kind.__getattribute__)
    reader = "items" if isinstance(value, Mapping) else "__iter__"
    return isinstance(value, Mapping | list | tuple) and inspect.isfunction(getattr(kind, reader))


def _is_scalar(value: object) -> bool:
    return isinstance(value, numbers.Number | str | bytes | np.generic)


def _part(value: Any) -> Part:
    if is_tensor(value):
        dtype = str(value.dtype).removeprefix("torch.")
        try:
            # Through its class, since a tensor can be given a `detach` of its own.
            dense = type(value).detach(value).to_dense()
            if dense.is_floating_point() and dense.itemsize < 4:
                return Part(np.asarray(dense.float().numpy(force=True), order="C"), dtype)
            return Part(dense.numpy(force=True).copy(), dtype)
        except (RuntimeError, TypeError):
            raise IncomparableError("a tensor whose values cannot be read") from None
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
        return Part(np.array(value, order="C"), value.dtype.name)
    if isinstance(value, set | frozenset) and all(map(_is_scalar, value)):
        return Part(np.array(frozenset(value), object), "set")
    if not (_is_scalar(value) or isinstance(value, list | tuple)):
        raise IncomparableError(f"a {type(value).__name__}, which cannot be compared")
    items = value if isinstance(value, list | tuple) else [value]
    is_text = any(isinstance(each, str | bytes) for each in items)
    values = np.array(value, object if is_text else None)
    return Part(values, "float" if values.dtype.kind in "fc" else values.dtype.name)


def proves_nothing(parts: Parts) -> str:
    """What they hold, if a function that did no work could have given them."""
    found = [part.values for part in parts.values() if part and part.is_numeric]
    # The first element settles nearly every case, without a pass over the rest.
    if any(
        v.size and v.dtype.kind in "fc" and np.isnan(v.flat[0]) and np.isnan(v).all() for v in found
    ):
        return "nothing but NaN"
    is_all = len(found) == sum(map(bool, parts.values())) and any(v.size > 1 for v in found)
    if is_all and not any(v.ravel()[:1000].any() or v.any() for v in found):
        return "nothing but zeros"
    return ""


def are_identical(first: Parts, second: Parts) -> bool:
    def same(a: Part | None, b: Part | None) -> bool:
        if a is None or b is None:
            return a is b
        return a.wrapper == b.wrapper and np.array_equal(a.values, b.values)

    return first.keys() == second.keys() and all(same(first[key], second[key]) for key in first)
