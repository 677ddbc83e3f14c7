"""`elementwise`: an addition or a multiplication and an activation, in either order."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused.formula import aten
from fused.formula.expressions import Expr
from fused.launch.errors import ArgumentError
from fused.ops.pair import PairOp

BINARY: dict[str, Callable[[Any, Any], Any]] = {"add": operator.add, "mul": operator.mul}
# In the order of UnaryKind in csrc/activations.h.
UNARY: dict[str, Callable[[Tensor, float], Tensor]] = {
    "scale": lambda x, scale: x * scale,
    "relu": lambda x, _: torch.relu(x),
    "tanh": lambda x, _: torch.tanh(x),
    "sigmoid": lambda x, _: torch.sigmoid(x),
    "silu": lambda x, _: F.silu(x),
    "gelu": lambda x, _: F.gelu(x),
    "gelu_tanh": lambda x, _: F.gelu(x, approximate="tanh"),
}
_RULE = f"ops must be one of {', '.join(BINARY)} and one of {', '.join(UNARY)}, in running order"


def _in_order(x: Any, y: Any, first: str, second: str, activate: Callable[[str, Any], Any]) -> Any:
    if first in BINARY:
        return activate(second, BINARY[first](x, y))
    return BINARY[second](x, activate(first, y))


class Elementwise(PairOp):
    schema = "elementwise(Tensor x, Tensor y, str first, str second, float scale=1.0) -> Tensor"

    def reference(
        self, x: Tensor, y: Tensor, first: str, second: str, scale: float = 1.0
    ) -> Tensor:
        return _in_order(x, y, first, second, lambda name, value: UNARY[name](value, scale))

    def check(self, x: Tensor, y: Tensor, first: str, second: str, scale: float) -> None:
        if not ((first in BINARY and second in UNARY) or (first in UNARY and second in BINARY)):
            raise self.error(f"{_RULE}, but is {(first, second)}")
        if scale != 1 and "scale" not in (first, second):
            raise self.error(
                f"scale is {scale}, but ops {(first, second)} has no 'scale' to use it"
            )
        self.check_broadcast(x=x, y=y)

    def expression(self, x: Expr, y: Expr, first: str, second: str, scale: Expr) -> Expr:
        def activate(name: str, value: Expr) -> Expr:
            if name == "gelu_tanh":
                return aten.ELEMENTWISE["gelu"](value, "tanh")
            return value * scale if name == "scale" else aten.ELEMENTWISE[name](value)

        return _in_order(x, y, first, second, activate)


ELEMENTWISE = Elementwise()


def elementwise(
    x: Tensor, y: Tensor, ops: Sequence[str], scale: float = 1.0, *, out: Tensor | None = None
) -> Tensor:
    """Two ops in one pass, with broadcasting.

    Args:
        x, y: The operands.
        ops: Two names, in the order in which they run. One is add or mul, and the other is scale,
            relu, tanh, sigmoid, silu, gelu or gelu_tanh. So ("add", "tanh") is `tanh(x + y)`, and
            ("tanh", "mul") is `x * tanh(y)`.
        scale: The factor of the op "scale".
        out: A tensor for the result, which may be one of the inputs.

    Example:
        >>> x = torch.randn(128, 768)
        >>> y = fused.ops.elementwise(x, torch.randn(768), ("add", "tanh"))
    """
    if len(ops) != 2:
        raise ArgumentError(f"elementwise: {_RULE}, but is {ops!r}")
    return ELEMENTWISE.__call__(x, y, ops[0], ops[1], scale, out=out)
