"""The gradients of a formula, in its own primitives. At corners and ties they are torch's.

Every value is one row, so a shape is a width, or empty for a value that is constant along the row.
A gradient is not summed over rows here. It is linear in each row's share, so that can come last.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

from fused.formula.expressions import Expr, apply, in_order, make, where
from fused.formula.formulas import (
    ANY_WIDTH,
    Formula,
    Window,
    fold,
    join,
    part_of,
    row_shape,
    width_of,
)
from fused.formula.primitives import FLAT, GELU_CUBIC, GELU_LINEAR

_Shares = Sequence[Expr | float | None]


def _sign(x: Expr) -> Expr:
    return (x > 0) - (x < 0)


def _at_ties(g: Expr, a: Expr, b: Expr) -> Expr:
    return where(apply("eq", a, b), g * 0.5, g)


def _of_power(g: Expr, y: Expr, base: Expr, exponent: Expr) -> _Shares:
    along_base = g * (exponent * apply("pow", base, exponent - 1))
    is_flat = apply("eq", base, 0) & (exponent >= 0)
    along_exponent = g * where(is_flat, 0, y * apply("log", base))
    return where(apply("eq", exponent, 0), 0, along_base), along_exponent


def _bell(x: Expr, factor: float) -> Expr:
    return apply("exp_nonpositive", x * x * factor)


def _truncated(x: Expr) -> Expr:
    return _sign(x) * apply("floor", apply("abs", x))


# From the gradient g at the result y, and the operands: each operand's share.
_ELEMENTWISE: dict[str, Callable[..., _Shares]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -(g / b) * y),
    "neg": lambda g, y, x: (-g,),
    "abs": lambda g, y, x: (g * _sign(x),),
    "maximum": lambda g, y, a, b: [where(c, 0, _at_ties(g, a, b)) for c in (a < b, a > b)],
    "minimum": lambda g, y, a, b: [where(c, 0, _at_ties(g, a, b)) for c in (a > b, a < b)],
    "clamp_min": lambda g, y, x, low: (where(x >= low, g, 0), where(x < low, g, 0)),
    "clamp_max": lambda g, y, x, high: (where(x <= high, g, 0), where(x > high, g, 0)),
    "where": lambda g, y, c, a, b: (None, where(c, g, 0), where(c, 0, g)),
    "through": lambda g, y, value, path: (None, g),
    "floor": lambda g, y, x: (0.0,),
    "round": lambda g, y, x: (0.0,),
    "bfloat16": lambda g, y, x: (apply("bfloat16", g),),
    "float16": lambda g, y, x: (apply("float16", g),),
    "sqrt": lambda g, y, x: (g / (y + y),),
    "root_of_norm": lambda g, y, x: (where(apply("eq", y, 0), 0, g / (y + y)),),
    "exp": lambda g, y, x: (g * y,),
    "exp_nonpositive": lambda g, y, x: (g * y,),
    "expm1": lambda g, y, x: (g * (y + 1),),
    "log": lambda g, y, x: (g / x,),
    "log1p": lambda g, y, x: (g / (x + 1),),
    "pow": _of_power,
    "sin": lambda g, y, x: (g * apply("cos", x),),
    "cos": lambda g, y, x: (g * -apply("sin", x),),
    "tanh": lambda g, y, x: (g * (apply("sigmoid_slope", x + x) * 4),),  # 1 - y * y would cancel.
    "sigmoid": lambda g, y, x: (g * apply("sigmoid_slope", x),),
    "sigmoid_slope": lambda g, y, x: (-g * y * apply("tanh", x * 0.5),),
    # Past the clamp GELU's sigmoid is flat, and an infinite slope would turn its 0 into NaN.
    "gelu_cubic": lambda g, y, x: (
        g * (where(x * x < 1e4, x * x, 1e4) * (3 * GELU_CUBIC) + GELU_LINEAR),
    ),
    "softplus": lambda g, y, x: (g * apply("sigmoid", x),),
    "erf": lambda g, y, x: (g * (_bell(x, -1) * (2 / math.sqrt(math.pi))),),
    "erfc": lambda g, y, x: (g * (_bell(x, -1) * (-2 / math.sqrt(math.pi))),),
    "normal_cdf": lambda g, y, x: (g * (_bell(x, -0.5) * (1 / math.sqrt(math.tau))),),
    "asin": lambda g, y, x: (g / apply("sqrt", (1 - x) * (1 + x)),),
    "acos": lambda g, y, x: (-g / apply("sqrt", (1 - x) * (1 + x)),),
    "atan": lambda g, y, x: (g / (x * x + 1),),
    "asinh": lambda g, y, x: (g / apply("sqrt", x * x + 1),),
    "acosh": lambda g, y, x: (g / apply("sqrt", (x - 1) * (x + 1)),),
    "atan2": lambda g, y, a, b: [
        g * side * where(apply("eq", a * a + b * b, 0), 0, 1 / (a * a + b * b)) for side in (b, -a)
    ],
    "fmod": lambda g, y, a, b: (g, -g * _truncated(a / b)),
}


def _of_largest(g: Expr, y: Expr, x: Expr, width: int) -> Expr:
    is_largest = apply("eq", x, y)
    return g / fold("sum", is_largest, width) * is_largest


def _of_first_largest(g: Expr, y: Expr, x: Expr, width: int) -> Expr:
    before = -make("position", shape=(width,))
    is_largest = apply("eq", x, y) | apply("ne", x, x)
    first = fold("max", where(is_largest, before, -math.inf), width)
    return where(apply("eq", before, first), g, 0)


def _shares(g: Expr, y: Expr) -> list[tuple[Expr | float | None, int]]:
    """For each operand, its share and the width of the row over which that was used."""
    if y.op == "sum":
        return [(g, y.attr)]
    if y.op in ("max", "first_max"):
        of_fold = _of_largest if y.op == "max" else _of_first_largest
        return [(of_fold(g, y, y.args[0], y.attr), y.attr)]
    if y.op == "slice":
        window, width = y.attr
        return [(join([g], [window], width), width)]
    if y.op == "join":
        windows: Sequence[Window] = y.attr
        return [(part_of(g, window, width_of(y)), window.count) for window in windows]
    return [(share, width_of(y)) for share in _ELEMENTWISE[y.op](g, y, *y.args)]


def gradients(
    given: Sequence[tuple[Expr, Expr, int]], inputs: Sequence[Expr]
) -> Mapping[Expr, Expr]:
    """`given` are results, each with its gradient and its width. An input may be left out."""
    ordered, varied = in_order(result for result, _, _ in given), set(inputs)
    for expr in ordered:
        if expr.op not in FLAT and not varied.isdisjoint(expr.args):
            varied.add(expr)
    found: dict[Expr, Expr] = {}

    def add(target: Expr, share: Expr | float | None, width: int) -> None:
        if share is None or target not in varied:
            return
        share = share if isinstance(share, Expr) else make("literal", attr=share)
        if width_of(target) < width:
            share = fold("sum", share, width)
        found[target] = found[target] + share if target in found else share

    for result, grad, width in given:
        add(result, grad, width)
    for expr in reversed(ordered):
        if expr in found and expr.args:
            for operand, (share, width) in zip(expr.args, _shares(found[expr], expr), strict=True):
                add(operand, share, width)
    return {each: found[each] for each in inputs if each in found}


@functools.lru_cache(maxsize=4096)
def origins(formula: Formula, given: tuple[int, ...], wanted: tuple[int, ...]) -> Mapping[int, int]:
    """For each wanted input, the first port that has its gradient. Outputs are counted first.

    A residual's gradient is the incoming one, and both terms of a sum have one between them.
    """
    ports, outputs = (*formula.outputs, *formula.inputs), len(formula.outputs)
    widths = [port.width if formula.row_axes else ANY_WIDTH for port in ports]
    read = [make("input", attr=k, shape=row_shape(width)) for k, width in enumerate(widths)]
    results = formula.expressions(read[outputs:])
    flowing = [(results[k], read[k], widths[k]) for k in given]
    found = gradients(flowing, [read[outputs + k] for k in wanted])
    first = {(read[k], ports[k]): k for k in given}
    return {
        k: first.setdefault((found[read[outputs + k]], ports[outputs + k]), outputs + k)
        for k in wanted
    }
