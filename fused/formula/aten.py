"""Torch's arithmetic in the primitives, spelled so that corners and their gradients are torch's.

Each function is named after its op, and is given expressions for tensors. A user's scalar goes
through `number`, and so reaches the kernel as an argument: another value needs no other build.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fused.formula import shaping
from fused.formula.errors import RefusedError
from fused.formula.expressions import Expr, Size, apply, are_equal, literal, make, where
from fused.formula.primitives import TRUTHS
from fused.launch.errors import ArgumentError

_occurrences = itertools.count()
_LARGEST_WHOLE_POWER = 8


def number(value: Any) -> Expr:
    """Two that happen to be equal stay apart, or the source would depend on that."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, complex):
        raise RefusedError("it has a complex number")
    return make("number", attr=(next(_occurrences), float(value)))


def truth(x: Expr) -> Expr:
    return x if x.op in TRUTHS else apply("ne", x, 0)


def _primitive(name: str) -> Callable[..., Expr]:
    return lambda *operands: apply(name, *map(number, operands))


exp, log, sqrt, tanh, sigmoid, softplus, floor, magnitude, detach, equal = map(
    _primitive,
    ("exp", "log", "sqrt", "tanh", "sigmoid", "softplus", "floor", "abs", "detach", "eq"),
)


def _scaled(x: Any, factor: Any) -> Expr:
    return number(x) if not isinstance(factor, Expr) and factor == 1 else number(x) * number(factor)


def _trunc(x: Expr) -> Expr:
    return where(x < 0, -floor(-x), floor(x))


def _sign(x: Expr) -> Expr:
    return _with_zero_gradient((x > 0) - (x < 0), x)


def _with_zero_gradient(value: Expr, x: Expr) -> Expr:
    """Not with none, which would leave `x.grad` unset."""
    return apply("through", value, floor(x))


def _floored(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """The quotient and the remainder. The quotient comes second, since x / y may round upwards."""
    rest = apply("fmod", x, y)
    rest = where(truth(rest) & apply("ne", rest < 0, y < 0), rest + y, rest)
    quotient = apply("round", (x - rest) / y)
    is_unbounded = equal(magnitude(y), math.inf) & apply("ne", rest, x)
    return where(equal(y, 0), x / y, where(is_unbounded & equal(rest, rest), -1, quotient)), rest


def _remainder(x: Any, y: Any) -> Expr:
    x, y = number(x), number(y)
    quotient, rest = _floored(x, y)
    return apply("through", rest, x - where(equal(y, 0), 0, detach(quotient)) * y)


def _div(x: Any, y: Any, rounding_mode: str | None = None) -> Expr:
    a, b = number(x), number(y)
    if rounding_mode is None:
        return a / b
    whole = _floored(a, b)[0] if rounding_mode == "floor" else _trunc(a / b)
    return _with_zero_gradient(whole, a + b)


def _pow(base: Any, exponent: Any) -> Expr:
    x = number(base)
    if isinstance(exponent, Expr):
        return apply("pow", x, exponent)
    if exponent in (0.5, -0.5):
        return sqrt(x) if exponent > 0 else 1 / sqrt(x)
    if exponent == 0:
        return _with_zero_gradient(literal(1), x)
    if not (abs(exponent) <= _LARGEST_WHOLE_POWER and exponent == int(exponent)):
        return apply("pow", x, number(exponent))
    result = x
    for bit in f"{abs(int(exponent)):b}"[1:]:
        result = result * result * x if bit == "1" else result * result
    return result if exponent > 0 else 1 / result


def _clamp(x: Expr, min: Any = None, max: Any = None) -> Expr:
    x = x if min is None else apply("clamp_min", x, number(min))
    return x if max is None else apply("clamp_max", x, number(max))


def _hardtanh(x: Expr, min_val: Any = -1, max_val: Any = 1) -> Expr:
    low, high = number(min_val), number(max_val)
    return where(x <= low, low, where(x >= high, high, x))


def _elu(x: Expr, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Expr:
    below = apply("expm1", _scaled(where(x > 0, 0, x), input_scale))
    return where(x > 0, _scaled(x, scale), below * number(alpha * scale))


def _softplus(x: Expr, beta: Any = 1, threshold: Any = 20) -> Expr:
    inner = _scaled(x, beta)
    curved = softplus(inner) if beta == 1 else softplus(inner) / number(beta)
    return where(inner > number(threshold), x, curved)


def _gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "none":
        return x * apply("normal_cdf", x)
    return x * sigmoid(apply("gelu_cubic", x))


def _lerp(start: Expr, end: Expr, weight: Any) -> Expr:
    weight, gap = number(weight), end - start
    return where(magnitude(weight) < 0.5, start + weight * gap, end - gap * (1 - weight))


def _logaddexp(a: Expr, b: Expr) -> Expr:
    are_infinite = equal(a, b) & equal(magnitude(a), math.inf)
    return where(are_infinite, a, apply("maximum", a, b) + softplus(-magnitude(a - b)))


def _nan_to_num(x: Expr, nan: Any, posinf: Any, neginf: Any) -> Expr:
    finite = where(
        equal(x, math.inf), number(posinf), where(equal(x, -math.inf), number(neginf), x)
    )
    return where(apply("ne", x, x), number(nan), finite)


def _sinh(x: Expr) -> Expr:
    """From e^(x/2), which neither cancels near 0 nor overflows too soon."""
    half = apply("expm1", where(x < 0, -x, x) * 0.5)
    size = half * (half + 2) / (half + 1) * (0.5 * (half + 1) + 0.5 / (half + 1))
    return where(equal(magnitude(x), math.inf), x, where(x < 0, -size, size))


def _cosh(x: Expr) -> Expr:
    half = exp(magnitude(x) * 0.5)
    return half * 0.5 * half + 0.5 / half / half


def _logit(x: Expr, eps: float | None = None) -> Expr:
    x = x if eps is None or eps < 0 else _clamp(x, eps, 1 - eps)
    return log(x / (1 - x))


def _xlogy(factor: Any, operand: Any) -> Expr:
    x, y = number(factor), number(operand)
    is_zero = equal(x, 0) & ((y <= 0) | equal(y, math.inf))
    return x * log(where(is_zero, 1, y))


def _round(x: Expr, decimals: int = 0) -> Expr:
    if not decimals:
        return apply("round", x)
    scale = number(10.0 ** abs(decimals))
    return apply("round", x * scale) / scale if decimals > 0 else apply("round", x / scale) * scale


_UNCHANGED = "neg abs exp expm1 log log1p sqrt sin cos tanh sigmoid erf erfc asin acos atan asinh"
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: _primitive(name) for name in _UNCHANGED.split()},
    **{name: _primitive(name) for name in ("acosh", "atan2", "fmod", "floor", "mul", "detach")},
    **{name: _primitive(name) for name in ("maximum", "minimum", "lt", "le", "eq", "ne")},
    "add": lambda x, y, alpha=1: number(x) + _scaled(y, alpha),
    "sub": lambda x, y, alpha=1: number(x) - _scaled(y, alpha),
    "rsub": lambda x, y, alpha=1: number(y) - _scaled(x, alpha),
    "addcmul": lambda x, a, b, value=1: x + _scaled(a, value) * b,
    "addcdiv": lambda x, a, b, value=1: x + _scaled(a, value) / b,
    "div": _div,
    "floor_divide": partial(_div, rounding_mode="floor"),
    "remainder": _remainder,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "pow": _pow,
    "lerp": _lerp,
    "gt": lambda x, y: number(x) > number(y),
    "ge": lambda x, y: number(x) >= number(y),
    "isnan": lambda x: apply("ne", x, x),
    "isinf": lambda x: equal(magnitude(x), math.inf),
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda x: equal(x, 0)),
    **dict.fromkeys(("logical_and", "bitwise_and"), lambda x, y: truth(x) & truth(number(y))),
    **dict.fromkeys(("logical_or", "bitwise_or"), lambda x, y: truth(x) | truth(number(y))),
    **dict.fromkeys(
        ("logical_xor", "bitwise_xor"), lambda x, y: apply("ne", truth(x), truth(number(y)))
    ),
    "where": lambda condition, x, y: where(condition, number(x), number(y)),
    "masked_fill": lambda x, mask, value: where(mask, number(value), x),
    "nan_to_num": _nan_to_num,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, max=high),
    "sign": _sign,
    "sgn": _sign,
    "ceil": lambda x: -floor(-x),
    "trunc": _trunc,
    "frac": lambda x: x - _trunc(x),
    "round": _round,
    "exp2": lambda x: apply("pow", 2, x),
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "logaddexp": _logaddexp,
    "logit": _logit,
    "xlogy": _xlogy,
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "sinh": _sinh,
    "cosh": _cosh,
    "atanh": lambda x: (apply("log1p", x) - apply("log1p", -x)) * 0.5,
    "relu": lambda x: where(x <= 0, 0, x),
    "threshold": lambda x, limit, value: where(x <= number(limit), number(value), x),
    "leaky_relu": lambda x, slope=0.01: where(x > 0, x, x * number(slope)),
    "_prelu_kernel": lambda x, slope: where(x > 0, x, x * slope),
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda x: where(x <= -3, 0, where(x >= 3, 1, (x + 3) / 6)),
    "hardswish": lambda x: x * where(x <= -3, 0, where(x >= 3, 1, (x + 3) / 6)),
    "hardshrink": lambda x, lambd=0.5: where(magnitude(x) <= number(lambd), 0, x),
    "softshrink": lambda x, lambd=0.5: where(
        magnitude(x) <= number(lambd), 0, x - detach(_sign(x)) * number(lambd)
    ),
    "elu": _elu,
    "celu": lambda x, alpha=1.0: _elu(x, alpha, 1, 1 / alpha),
    "softplus": _softplus,
    "log_sigmoid_forward": lambda x: (-softplus(-x), None),
    "silu": lambda x: x * sigmoid(x),
    "mish": lambda x: x * tanh(softplus(x)),
    "gelu": _gelu,
}
# These compare with their scalars, which torch first rounds to the tensor's type.
ROUNDS_SCALARS = frozenset(
    {"lt", "le", "gt", "ge", "eq", "ne", "clamp", "clamp_min", "clamp_max", "hardtanh", "threshold"}
)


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


def _layer_norm(x: Expr, sizes: Sequence[Size], weight: Any, bias: Any, eps: float) -> Any:
    _, centred, variance = _moments(_trailing(x, sizes), x, 0)
    y = centred * (1 / sqrt(variance + number(eps)))
    y = y if weight is None else y * weight
    return y if bias is None else y + bias, None, None


def _rms_norm(x: Expr, sizes: Sequence[Size], weight: Any, eps: float | None) -> Any:
    mean = _trailing(x, sizes).fold("mean", x * x)
    y = x * (1 / sqrt(mean + number(2.0**-23 if eps is None else eps)))
    return y if weight is None else y * weight, None


def _loss(of_gap: Callable[..., Expr]) -> Callable[..., Expr]:
    def loss(x: Expr, target: Expr, reduction: int = 1, *options: Any) -> Expr:
        terms = of_gap(x - target, *map(number, options))
        return (lambda same: same, _mean, _sum)[reduction](terms)

    return loss


def _huber(gap: Expr, delta: Expr | float = 1.0) -> Expr:
    return where(magnitude(gap) < delta, gap * gap * 0.5, (magnitude(gap) - 0.5 * delta) * delta)


def _glu(x: Expr, dim: int = -1) -> Expr:
    value, gate = shaping.SHAPING["split"](x, int(x.shape[dim]) // 2, dim)
    return value * sigmoid(gate)  # type: ignore[no-any-return]


ALONG_ROWS: dict[str, Callable[..., Any]] = {
    "sum": _sum,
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
    "logsumexp": _reduction(_logsumexp),
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "mse_loss": _loss(lambda gap: gap * gap),
    "huber_loss": _loss(_huber),
}
# Their results have the first argument's type, and their arguments name its sizes.
SIZED: dict[str, Callable[..., Any]] = {
    "native_layer_norm": _layer_norm,
    "_fused_rms_norm": _rms_norm,
    "glu": _glu,
    "constant_pad_nd": lambda x, margins, value=0: shaping.padded(x, margins, number(value)),
}
