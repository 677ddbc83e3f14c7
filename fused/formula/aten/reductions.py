"""Reductions over trailing axes, and the softmaxes and norms that are made of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from fused.formula import shaping
from fused.formula.aten.basics import detach, equal, log, magnitude, number, sqrt, truth
from fused.formula.errors import RefusedError
from fused.formula.expressions import Expr, Size, apply, are_equal, make, where
from fused.launch.errors import ArgumentError


class _Row:
    """The trailing axes that a reduction names."""

    def __init__(self, x: Expr, dim: int | Sequence[int] | None) -> None:
        rank = len(x.shape)
        dims = [dim] if isinstance(dim, int) else dim or range(rank)
        self._axes = {shaping.axis_of(each, rank) for each in dims}
        wide = [axis for axis in range(rank) if x.shape[axis] != 1]
        first = min(self._axes.intersection(wide), default=rank)
        if not self._axes.issuperset(axis for axis in wide if axis > first):
            raise RefusedError(
                f"only trailing axes can be reduced, and dim is {dim} of {rank} axes"
            )
        self._shape, self._reduced = x.shape, rank - first

    def fold(self, op: str, x: Expr, correction: float = 0) -> Expr:
        if not self._reduced:
            return x / max(1 - correction, 0) if correction else x
        shape = self._shape[: -self._reduced] + (1,) * self._reduced
        return make(op, [shaping.expanded(x, self._shape)], (self._reduced, correction), shape)

    def result(self, x: Expr, keepdim: bool) -> Expr:
        sizes = enumerate(x.shape)
        return (
            x if keepdim else shaping.viewed(x, tuple(n for k, n in sizes if k not in self._axes))
        )


def _reduction(compute: Callable[[_Row, Expr], Expr]) -> Callable[..., Expr]:
    def reduce(x: Expr, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Expr:
        row = _Row(x, dim)
        return row.result(compute(row, x), keepdim)

    return reduce


_sum = _reduction(lambda row, x: row.fold("sum", x))
_mean = _reduction(lambda row, x: row.fold("mean", x))
_amax = _reduction(lambda row, x: row.fold("max", x))
_first_max = _reduction(lambda row, x: row.fold("first_max", x))


def _max(x: Expr, dim: int | None = None, keepdim: bool = False) -> Any:
    return _amax(x) if dim is None else (_first_max(x, dim, keepdim), None)


def _min(x: Expr, dim: int | None = None, keepdim: bool = False) -> Any:
    return -_amax(-x) if dim is None else (-_first_max(-x, dim, keepdim), None)


def _moments(row: _Row, x: Expr, correction: float) -> tuple[Expr, Expr, Expr]:
    """The mean, x less the mean, and the variance."""
    mean = row.fold("mean", x)
    # The deviations add up to 0, so no gradient would flow from the variance to the mean.
    deviation = x - detach(mean)
    return mean, x - mean, row.fold("mean", deviation * deviation, correction)


def _var_mean(
    x: Expr, dim: Any = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Expr, Expr]:
    row = _Row(x, dim)
    mean, _, variance = _moments(row, x, 1 if correction is None else correction)
    return row.result(variance, keepdim), row.result(mean, keepdim)


def _std_mean(*args: Any, **kwargs: Any) -> tuple[Expr, Expr]:
    variance, mean = _var_mean(*args, **kwargs)
    return apply("root_of_norm", variance), mean


def _norm(
    x: Expr, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Expr:
    if ord == 2:
        return apply("root_of_norm", _sum(x * x, dim, keepdim))
    if ord in (1, math.inf):
        return (_sum if ord == 1 else _amax)(magnitude(x), dim, keepdim)
    raise RefusedError(f"only the norms 1, 2 and infinity are known, and ord is {ord}")


def _below_the_largest(x: Expr, dim: int) -> tuple[Expr, Expr, Expr]:
    row = _Row(x, dim)
    shifted = x - detach(row.fold("max", x))
    powers = apply("exp_nonpositive", shifted)
    return shifted, powers, row.fold("sum", powers)


def _softmax(x: Expr, dim: int, half_to_float: bool) -> Expr:
    _, powers, total = _below_the_largest(x, dim)
    return powers * (1 / total)


def _log_softmax(x: Expr, dim: int, half_to_float: bool) -> Expr:
    shifted, _, total = _below_the_largest(x, dim)
    return shifted - log(total)


def _logsumexp(row: _Row, x: Expr) -> Expr:
    largest = detach(row.fold("max", x))
    is_infinite = equal(magnitude(largest), math.inf)
    shift = where(is_infinite, 0, largest)
    total = row.fold("sum", apply("exp_nonpositive", x - shift))
    return where(is_infinite, largest, log(total) + shift)


def _trailing(x: Expr, sizes: Sequence[Size]) -> _Row:
    if len(sizes) > len(x.shape) or not all(map(are_equal, sizes[::-1], x.shape[::-1])):
        raise ArgumentError("normalized_shape must be the last sizes of the input")
    return _Row(x, range(-len(sizes), 0))


def layer_norm(x: Expr, sizes: Sequence[Size], weight: Any, bias: Any, eps: float) -> Any:
    _, centred, variance = _moments(_trailing(x, sizes), x, 0)
    y = centred * (1 / sqrt(variance + number(eps)))
    y = y if weight is None else y * weight
    return y if bias is None else y + bias, None, None


def rms_norm(x: Expr, sizes: Sequence[Size], weight: Any, eps: float | None) -> Any:
    mean = _trailing(x, sizes).fold("mean", x * x)
    y = x * (1 / sqrt(mean + number(2.0**-23 if eps is None else eps)))
    return y if weight is None else y * weight, None


REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": _sum,
    "nansum": lambda x, *args, **kwargs: _sum(where(equal(x, x), x, 0), *args, **kwargs),
    "mean": _mean,
    "amax": _amax,
    "amin": lambda x, *args: -_amax(-x, *args),
    "max": _max,
    "min": _min,
    "any": lambda x, *args: _amax(truth(x), *args),
    "all": lambda x, *args: -_amax(-truth(x), *args),
    "var": lambda *args, **kwargs: _var_mean(*args, **kwargs)[0],
    "std": lambda *args, **kwargs: _std_mean(*args, **kwargs)[0],
    "var_mean": _var_mean,
    "std_mean": _std_mean,
    "linalg_vector_norm": _norm,
    "norm": lambda x, p=None, *args, **kwargs: _norm(x, 2 if p is None else p, *args, **kwargs),
    "dist": lambda x, y, p=2: _norm(x - y, p),
    "logsumexp": _reduction(_logsumexp),
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
}
