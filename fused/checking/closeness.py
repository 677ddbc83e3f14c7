"""Whether one result is close to another, allowing for what rounding does to the base itself.

An element's error is its distance from the base's, over the sum of its size and a typical one's.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fused.checking.check import Check
from fused.checking.results import Outcome, Part, Parts

Values = NDArray[Any]
# The error that any element may have. Types that are not here are exact.
TOLERANCE = {"float64": 1e-9, "float32": 1e-4, "float16": 8e-3, "bfloat16": 6e-2}
TOLERANCE |= {"complex128": 1e-9, "complex64": 1e-4}
TOLERANCE["float"] = TOLERANCE["float32"]  # A Python float may be the `.item()` of one.
# The root mean square of the errors. In a half type, another formula can be within a few roundings
# at every element, but it is off at all of them at once.
_OVERALL = {"float16": 0.6 * 2**-10, "bfloat16": 0.6 * 2**-7}
# The same two limits, as multiples of the base's own errors against float64.
_TIMES_OWN, _TIMES_OWN_OVERALL = 8, 4
_MEANINGLESS = 0.25  # an error at which the values have little to do with each other
_SMALLEST_FLOAT16 = 2**-14  # below which its steps no longer shrink
_SAMPLED = 20_000
_PIECE = 1 << 15  # so that temporaries stay in cache
FEW = 64  # elements, which are too few to say what is typical


@dataclass(frozen=True)
class Reference:
    """The base's result, and what else is known of it."""

    parts: Parts
    tolerance: float | None = None  # the user's, in place of our limits
    typical: Mapping[str, float] = field(default_factory=dict)  # of small parts, on other inputs
    exact: Parts | None = None  # in float64
    nudged: Sequence[Parts] = ()  # on inputs that differ by a rounding error


@dataclass(frozen=True)
class _OwnError:
    usual: float = 0  # which 99% of the elements stay within
    overall: float = 0


def compare_results(got: Parts, reference: Reference) -> Outcome:
    if got.keys() != reference.parts.keys():
        return Outcome(Check.UNCHECKED, "its result is laid out differently")
    own_errors = _own_errors(reference)
    for label, part in reference.parts.items():
        if part is None:
            continue
        if (mine := got[label]) is None:
            return Outcome(Check.DIFFERS, f"{label} is missing", is_gross=True)
        if mine.wrapper not in ("", part.wrapper):
            why = f"{label} comes in a {mine.wrapper}, which can put off its work until it is read"
            return Outcome(Check.DIFFERS, why, is_gross=True)
        if mine.values.shape != part.values.shape:
            why = f"{label} has shape {list(mine.values.shape)}, not {list(part.values.shape)}"
            return Outcome(Check.DIFFERS, why, is_gross=True)
        limits = _limits(mine, part, reference.tolerance, own_errors.get(label, _OwnError()))
        fault, is_gross = _fault(mine.values, part, label, reference, *limits)
        if fault:
            unlike = f" ({mine.dtype} against {part.dtype})" if mine.dtype != part.dtype else ""
            return Outcome(Check.DIFFERS, f"{label} {fault}{unlike}", is_gross)
    return Outcome(Check.AGREES)


def have_moved(parts: Parts, earlier: Parts) -> bool:
    """Whether the earlier result would be wrong now. A sample nearly always settles that."""

    def sampled(whole: Parts) -> Parts:
        return {key: p and Part(_sample(p.values), p.dtype) for key, p in whole.items()}

    pairs = ((sampled(earlier), sampled(parts)), (earlier, parts))
    return any(compare_results(a, Reference(b)).check is not Check.AGREES for a, b in pairs)


def typical_size(values: Values) -> float:
    """The root mean square, unless a few huge values such as a mask's would make it so."""
    sizes = np.abs(_sample(values)).astype(float)
    sizes = sizes[(sizes > 0) & (sizes < 1e30)]
    if not sizes.size:
        return 0.0
    return min(float(np.sqrt(np.mean(sizes**2))), 100 * float(np.median(sizes)))


def _sample(values: Values) -> Values:
    return values.ravel()[:: values.size // _SAMPLED | 1]


def _like(part: Part, others: Parts | None, label: str) -> Values | None:
    other = (others or {}).get(label)
    fits = other and other.is_numeric and other.values.shape == part.values.shape
    return other.values if other and fits else None


def _own_errors(reference: Reference) -> dict[str, _OwnError]:
    found = {}
    for label, part in reference.parts.items():
        exact = _like(part, reference.exact, label) if part and part.dtype in TOLERANCE else None
        if part and exact is not None:
            values = _sample(part.values)
            with np.errstate(all="ignore"):
                errors = np.abs(values - _sample(exact)) / (np.abs(values) + typical_size(values))
            if (errors := errors[np.isfinite(errors)]).size:
                overall = np.sqrt(np.mean(np.minimum(errors, 1) ** 2))
                found[label] = _OwnError(float(np.quantile(errors, 0.99)), float(overall))
    # A base that reads float64 as another type gives rubbish throughout, which must widen nothing.
    return found if any(own.usual < _MEANINGLESS for own in found.values()) else {}


def _limits(
    got: Part, wanted: Part, tolerance: float | None, own: _OwnError
) -> tuple[float, float]:
    """For each element, and overall. Answering in half precision earns no wider ones."""
    if tolerance is not None:
        return tolerance, np.inf
    # Then it is zero but for rounding, as the gradient of a key's bias is.
    times = 16 if own.usual > 2 * _MEANINGLESS else 1
    floor = max(TOLERANCE.get(wanted.dtype, 0), min(TOLERANCE.get(got.dtype, 0), 1e-4))
    overall = max(_OVERALL.get(wanted.dtype, np.inf), times * _TIMES_OWN_OVERALL * own.overall)
    luck = 1 + 4 / max(wanted.values.size, 1) ** 0.5
    return max(floor, times * _TIMES_OWN * own.usual), overall * luck


def _fault(
    got: Values, part: Part, label: str, reference: Reference, limit: float, overall: float
) -> tuple[str, bool]:
    """What is wrong, if anything, and whether it is past all that rounding could explain."""
    is_numeric = part.is_numeric and got.dtype.kind in "biufc"
    shape, got, wanted = got.shape, got.ravel(), part.values.ravel()
    if np.array_equal(got, wanted):
        return "", False
    if is_numeric:
        wrong, squares, capped = np.zeros(got.size, bool), 0.0, 0.0
        for piece, errors in _errors(got, part, label, reference, limit):
            if errors.max() > limit:
                wrong[piece] = errors > limit
                errors = np.minimum(errors, 1)
                capped += float(errors.sum())
            squares += float(np.square(errors).sum())
        spread = (squares / got.size) ** 0.5
        is_gross = got.size > FEW and capped > _MEANINGLESS * got.size
        if not wrong.any():
            why = f"is off by {spread:.2%} overall, where rounding explains {overall:.2%}"
            return (why if spread > overall else ""), False
    else:
        wrong, is_gross = np.asarray(got != wanted), True
    what = "differs"
    if is_numeric and (nans := wrong & np.isnan(got)).any():
        what, wrong = "is NaN", nans
    at = int(wrong.argmax())
    mine, theirs = (_spell(each[at], is_numeric) for each in (got, wanted))
    if not shape:
        return f"is {mine}, not {theirs}", is_gross
    index = [int(each) for each in np.unravel_index(at, shape)]
    extent = f"{np.count_nonzero(wrong):,} of {wrong.size:,} elements"
    return f"{what} in {extent}, such as {mine} for {theirs} at {index}", is_gross


def _errors(
    got: Values, part: Part, label: str, reference: Reference, limit: float
) -> Iterator[tuple[slice, Values]]:
    """A piece at a time. None is NaN, so that no comparison can pass by being false."""
    wanted = part.values.ravel()
    typical = max(typical_size(wanted), reference.typical.get(label, 0))
    typical += _SMALLEST_FLOAT16 if part.dtype == "float16" else 0
    exact = _like(part, reference.exact, label)
    exact = None if exact is None else exact.ravel()
    others = (_like(part, each, label) for each in reference.nudged)
    nudged = [each.ravel() for each in others if each is not None]
    for start in range(0, got.size, _PIECE):
        piece = slice(start, start + _PIECE)
        errors = _distance(got[piece], wanted[piece], typical, limit)
        if exact is not None:
            errors = np.minimum(errors, _distance(got[piece], exact[piece], typical, limit))
        for other in nudged:
            # Where a rounding error in the inputs makes the base jump, as at a tie, we may too.
            jump = _distance(other[piece], wanted[piece], typical, limit)
            follows = (errors <= 2 * jump) & np.isfinite(jump) if limit else False
            errors[(jump > limit) & (follows | (got[piece] == other[piece]))] = 0
        yield piece, errors


def _distance(got: Values, wanted: Values, typical: float, limit: float) -> Values:
    with np.errstate(all="ignore"):
        if limit:
            is_wide = wanted.dtype.kind in "fc" and wanted.itemsize > 2
            target = wanted if is_wide else wanted.astype(float)
            errors: Values = np.abs(got - target)
            np.divide(errors, np.abs(target) + typical, out=errors)
            if np.isfinite(errors.max()):
                return errors
        else:
            errors = np.full(got.size, np.inf)
        errors[np.isnan(errors)] = np.inf
        errors[(got == wanted) | (np.isnan(got) & np.isnan(wanted))] = 0
    return errors


def _spell(value: Any, is_numeric: bool) -> str:
    return f"{value:.6g}" if is_numeric and value.dtype.kind == "f" else str(value)[:40]
