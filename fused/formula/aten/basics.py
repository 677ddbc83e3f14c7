"""What the spellings of all ops are made of."""

import itertools
from collections.abc import Callable
from typing import Any

from fused.formula.errors import RefusedError
from fused.formula.expressions import Expr, apply, make
from fused.formula.primitives import TRUTHS

_occurrences = itertools.count()


def number(value: Any) -> Expr:
    """Two that happen to be equal stay apart, or the source would depend on that."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, complex):
        raise RefusedError("it has a complex number")
    return make("number", attr=(next(_occurrences), float(value)))


def truth(x: Expr) -> Expr:
    return x if x.op in TRUTHS else apply("ne", x, 0)


def primitive(name: str) -> Callable[..., Expr]:
    return lambda *operands: apply(name, *map(number, operands))


exp, log, sqrt, tanh, sigmoid, softplus, floor, magnitude, detach, equal = map(
    primitive,
    ("exp", "log", "sqrt", "tanh", "sigmoid", "softplus", "floor", "abs", "detach", "eq"),
)


def scaled(x: Any, factor: Any) -> Expr:
    return number(x) if not isinstance(factor, Expr) and factor == 1 else number(x) * number(factor)


def sign(x: Expr) -> Expr:
    return with_zero_gradient((x > 0) - (x < 0), x)


def with_zero_gradient(value: Expr, x: Expr) -> Expr:
    """Not with none, which would leave `x.grad` unset."""
    return apply("through", value, floor(x))
