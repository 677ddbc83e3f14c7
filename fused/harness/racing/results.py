"""Whether two callables returned the same thing: tensors, arrays, numbers, or nests of them."""

import dataclasses
import numbers
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fused.perf.comparison.model import Check

# Of an element's own size plus a typical one's, as for the built-in cases. The rest are exact.
TOLERANCE = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 6e-2}
TOLERANCE |= {"complex128": 1e-9, "complex64": 1e-4}
TOLERANCE["float"] = TOLERANCE["float32"]  # A Python float may be the `.item()` of one.
_DEEPEST, _MOST_PARTS = 20, 100_000
_SAMPLED = 100_000


class IncomparableError(Exception):
    """Its text completes "it returns ..."."""


@dataclass(frozen=True)
class Part:
    """A copy of one array of a result, since the next call may write over the original."""

    values: NDArray[Any]
    dtype: str


@dataclass(frozen=True)
class Outcome:
    check: Check
    why: str = ""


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


def _collect(value: Any, label: str, parts: Parts, depth: int) -> None:
    if depth > _DEEPEST or len(parts) > _MOST_PARTS:
        raise IncomparableError(f"over {_MOST_PARTS:,} parts, or nests over {_DEEPEST} deep")
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        for key, each in value.items():
            _collect(each, f"{label}[{key!r}]", parts, depth + 1)
    elif isinstance(value, list | tuple) and not all(map(_is_scalar, value)):
        for i, each in enumerate(value):
            _collect(each, f"{label}[{i}]" if len(value) > 1 else label, parts, depth + 1)
    else:
        parts[label] = None if value is None else _part(value)


def _is_scalar(value: object) -> bool:
    return isinstance(value, numbers.Number | str | bytes | np.generic)


def _part(value: Any) -> Part:
    if is_tensor(value):
        dtype = str(value.dtype).removeprefix("torch.")
        try:
            dense = value.detach().to_dense()
            wide = dense.float() if dense.is_floating_point() and dense.itemsize < 4 else dense
            return Part(wide.numpy(force=True).copy(), dtype)
        except (RuntimeError, TypeError):
            raise IncomparableError("a tensor whose values cannot be read") from None
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
        return Part(np.array(value), value.dtype.name)
    if isinstance(value, set | frozenset) and all(map(_is_scalar, value)):
        return Part(np.array(frozenset(value), object), "set")
    if not (_is_scalar(value) or isinstance(value, list | tuple)):
        raise IncomparableError(f"a {type(value).__name__}, which cannot be compared")
    items = value if isinstance(value, list | tuple) else [value]
    is_text = any(isinstance(each, str | bytes) for each in items)
    values = np.array(value, object if is_text else None)
    return Part(values, "float" if values.dtype.kind in "fc" else values.dtype.name)


def compare_results(
    got: Parts, wanted: Parts, tolerance: float | None, exact: Parts | None = None
) -> Outcome:
    """With `exact`, its values stand in for those of `wanted`, which still sets the tolerance."""
    if got.keys() != wanted.keys():
        return Outcome(Check.UNCHECKED, "its result is laid out differently")
    for label, part in wanted.items():
        if part is None:
            continue
        if (mine := got[label]) is None:
            return Outcome(Check.DIFFERS, f"{label} is missing")
        target = (exact or {}).get(label) or part
        allowed = _tolerance(mine, part) if tolerance is None else tolerance
        if fault := _fault(mine.values, target.values, allowed):
            unlike = f" ({mine.dtype} against {part.dtype})" if mine.dtype != part.dtype else ""
            return Outcome(Check.DIFFERS, f"{label} {fault}{unlike}")
    if any(part and _is_all_nan(part.values) for part in wanted.values()):
        return Outcome(Check.UNCHECKED, "both give nothing but NaN")
    return Outcome(Check.AGREES)


def _is_all_nan(values: NDArray[Any]) -> bool:
    return bool(values.size and values.dtype.kind in "fc" and np.isnan(values).all())


def _tolerance(got: Part, wanted: Part) -> float:
    """Answering in half precision earns no wider tolerance."""
    own = min(TOLERANCE.get(got.dtype, 0), TOLERANCE["float32"])
    return max(TOLERANCE.get(wanted.dtype, 0), own)


def _fault(got: NDArray[Any], wanted: NDArray[Any], tolerance: float) -> str:
    if got.shape != wanted.shape:
        return f"has shape {list(got.shape)}, not {list(wanted.shape)}"
    shape, got, wanted = got.shape, got.ravel(), wanted.ravel()
    wrong = np.asarray(got != wanted)
    is_numeric = got.dtype.kind in "biufc" and wanted.dtype.kind in "biufc"
    if is_numeric and wrong.any():
        wrong &= ~(np.isnan(got) & np.isnan(wanted))
        if tolerance:
            exact = wanted if wanted.dtype.kind in "fc" else wanted.astype(float)
            with np.errstate(all="ignore"):
                close = np.abs(got - exact) <= tolerance * (np.abs(exact) + _typical(exact))
            wrong &= ~(close & np.isfinite(exact))
    if not wrong.any():
        return ""
    what = "differs"
    if is_numeric and (nans := wrong & np.isnan(got)).any():
        what, wrong = "is NaN", nans
    at = int(wrong.argmax())
    mine, theirs = (_spell(each[at], is_numeric) for each in (got, wanted))
    if not shape:
        return f"is {mine}, not {theirs}"
    index = [int(each) for each in np.unravel_index(at, shape)]
    extent = f"{int(wrong.sum()):,} of {wrong.size:,} elements"
    return f"{what} in {extent}, such as {mine} for {theirs} at {index}"


def _spell(value: Any, is_numeric: bool) -> str:
    return f"{value:.6g}" if is_numeric and value.dtype.kind == "f" else str(value)[:40]


def _typical(values: NDArray[Any]) -> float:
    """The root mean square, unless a few huge values such as a mask's would make it so."""
    sizes = np.abs(values[:: values.size // _SAMPLED | 1]).astype(float)
    sizes = sizes[(sizes > 0) & (sizes < 1e30)]
    if not sizes.size:
        return 0.0
    return min(float(np.sqrt(np.mean(sizes**2))), 100 * float(np.median(sizes)))
