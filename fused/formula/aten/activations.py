"""The activations of `torch.nn.functional`."""

from collections.abc import Callable
from typing import Any

from fused.formula import shaping
from fused.formula.aten.basics import (
    detach,
    magnitude,
    number,
    scaled,
    sigmoid,
    sign,
    softplus,
    tanh,
)
from fused.formula.errors import RefusedError
from fused.formula.expressions import Expr, apply, where


def _hardtanh(x: Expr, min_val: Any = -1, max_val: Any = 1) -> Expr:
    low, high = number(min_val), number(max_val)
    return where(x <= low, low, where(x >= high, high, x))


def _elu(x: Expr, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Expr:
    below = apply("expm1", scaled(where(x > 0, 0, x), input_scale))
    return where(x > 0, scaled(x, scale), below * number(alpha * scale))


def _softplus(x: Expr, beta: Any = 1, threshold: Any = 20) -> Expr:
    inner = scaled(x, beta)
    curved = softplus(inner) if beta == 1 else softplus(inner) / number(beta)
    return where(inner > number(threshold), x, curved)


def _gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "none":
        return x * apply("normal_cdf", x)
    return x * sigmoid(apply("gelu_cubic", x))


def _rrelu(
    x: Expr, noise: Expr, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False
) -> Expr:
    if training:
        raise RefusedError("in training it draws random numbers")
    return where(x > 0, x, x * number((lower + upper) / 2))


def glu(x: Expr, dim: int = -1) -> Expr:
    value, gate = shaping.SHAPING["split"](x, int(x.shape[dim]) // 2, dim)
    return value * sigmoid(gate)  # type: ignore[no-any-return]


ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "relu": lambda x: where(x <= 0, 0, x),
    "threshold": lambda x, limit, value: where(x <= number(limit), number(value), x),
    "leaky_relu": lambda x, slope=0.01: where(x > 0, x, x * number(slope)),
    "rrelu_with_noise": _rrelu,
    "_prelu_kernel": lambda x, slope: where(x > 0, x, x * slope),
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda x: where(x <= -3, 0, where(x >= 3, 1, (x + 3) / 6)),
    "hardswish": lambda x: x * where(x <= -3, 0, where(x >= 3, 1, (x + 3) / 6)),
    "hardshrink": lambda x, lambd=0.5: where(magnitude(x) <= number(lambd), 0, x),
    "softshrink": lambda x, lambd=0.5: where(
        magnitude(x) <= number(lambd), 0, x - detach(sign(x)) * number(lambd)
    ),
    "elu": _elu,
    "celu": lambda x, alpha=1.0: _elu(x, alpha, 1, 1 / alpha),
    "softplus": _softplus,
    "log_sigmoid_forward": lambda x: (-softplus(-x), None),
    "silu": lambda x: x * sigmoid(x),
    "mish": lambda x: x * tanh(softplus(x)),
    "gelu": _gelu,
}
