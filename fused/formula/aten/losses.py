"""The losses that torch does not spell in simpler ops itself."""

from collections.abc import Callable
from typing import Any

from fused.formula.aten.basics import detach, log, magnitude, number, softplus
from fused.formula.aten.reductions import REDUCTIONS
from fused.formula.expressions import Expr, apply, where

_NONE, _MEAN, _SUM = range(3)
# Of binary cross-entropy, torch keeps the logarithms and the slope's divisor above these.
_LEAST_LOGARITHM, _LEAST_DIVISOR = -100, 1e-12


def _reduced(terms: Expr, reduction: int, weight: Expr | None = None) -> Expr:
    terms = terms if weight is None else terms * weight
    if reduction == _NONE:
        return terms
    return REDUCTIONS["sum" if reduction == _SUM else "mean"](terms)  # type: ignore[no-any-return]


def _squared(x: Expr, target: Expr, reduction: int = _MEAN) -> Expr:
    return _reduced((x - target) * (x - target), reduction)


def _huber(x: Expr, target: Expr, reduction: int = _MEAN, delta: float = 1.0) -> Expr:
    gap, limit = x - target, number(delta)
    linear = (magnitude(gap) - 0.5 * limit) * limit
    return _reduced(where(magnitude(gap) < limit, gap * gap * 0.5, linear), reduction)


def _smooth_l1(x: Expr, target: Expr, reduction: int = _MEAN, beta: float = 1.0) -> Expr:
    gap, limit = x - target, number(beta)
    if beta == 0:
        return _reduced(magnitude(gap), reduction)
    linear = magnitude(gap) - 0.5 * limit
    return _reduced(where(magnitude(gap) < limit, gap * gap * (0.5 / limit), linear), reduction)


def _soft_margin(x: Expr, target: Expr, reduction: int = _MEAN) -> Expr:
    return _reduced(softplus(-(x * target)), reduction)


def _of_logits(
    x: Expr,
    target: Expr,
    weight: Expr | None = None,
    pos_weight: Expr | None = None,
    reduction: int = _MEAN,
) -> Expr:
    surprise = softplus(-x)
    if pos_weight is not None:
        surprise *= (pos_weight - 1) * target + 1
    return _reduced((1 - target) * x + surprise, reduction, weight)


def _of_probabilities(
    x: Expr, target: Expr, weight: Expr | None = None, reduction: int = _MEAN
) -> Expr:
    is_certain = x * (1 - x) < _LEAST_DIVISOR
    inner = where(is_certain, detach(x), x)
    yes, no = (
        apply("clamp_min", y, _LEAST_LOGARITHM) for y in (log(inner), apply("log1p", -inner))
    )
    slope = where(is_certain, detach(x - target) / _LEAST_DIVISOR, 0)
    terms = (target - 1) * no - target * yes + apply("through", 0, x * slope)
    return _reduced(terms, reduction, weight)


LOSSES: dict[str, Callable[..., Any]] = {
    "mse_loss": _squared,
    "huber_loss": _huber,
    "smooth_l1_loss": _smooth_l1,
    "soft_margin_loss": _soft_margin,
    "binary_cross_entropy": _of_probabilities,
    "binary_cross_entropy_with_logits": _of_logits,
}
