"""`elementwise`: an addition or a multiplication and an activation, in either order."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused.launch.errors import ArgumentError
from fused.launch.kernel import Kernel
from fused.launch.layout import Operand, Output, memory_order
from fused.launch.plan import Fields
from fused.ops import broadcasting
from fused.ops.base.autograd import Saved, gradients_of
from fused.ops.base.op import BackwardOp, Op

BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"add": torch.add, "mul": torch.mul}
# In the order of UnaryKind in csrc/elementwise/args.h.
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


def apply_pair(x: Tensor, y: Tensor | None, first: str, second: str, scale: float) -> Tensor:
    """The reference of the whole family. Without y it is the activation `second` alone."""
    if y is None:
        return UNARY[second](x, scale)
    if first in BINARY:
        return UNARY[second](BINARY[first](x, y), scale)
    return BINARY[second](x, UNARY[first](y, scale))


def _formula(y: Operand | None, first: str, second: str, scale: float) -> Fields:
    """The fields that choose a Formula in csrc/elementwise/formulas.h."""
    unary, binary = (second, first) if first in BINARY else (first, second)
    form = 4 if y is None else 2 * (first in UNARY) + (binary == "mul")
    return {"unary": list(UNARY).index(unary), "form": form, "scale": scale}


class PairOp(Op):
    """An op that the elementwise kernel serves."""

    in_place = True

    def as_pair(self, *args: Any, **kwargs: Any) -> tuple[Any, Any, str, str, float]:
        """Its arguments as those of `apply_pair`."""
        raise NotImplementedError

    def check_broadcast(self, **operands: Tensor) -> None:
        (x_name, x), (y_name, y) = operands.items()
        if broadcasting.result_shape(x.shape, y.shape) is None:
            raise self.error(
                f"{x_name} and {y_name} must broadcast together, "
                f"but have shapes {tuple(x.shape)} and {tuple(y.shape)}"
            )

    def kernel(self, *args: Any, **kwargs: Any) -> Kernel | None:
        return Kernel.for_tensors("elementwise", "forward", *self.as_pair(*args)[:2])

    def outputs(self, *args: Any, **kwargs: Any) -> Sequence[Output]:
        x, y = self.as_pair(*args)[:2]
        shape = x.shape if y is None else broadcasting.result_shape(x.shape, y.shape)
        assert shape is not None
        full_size = (arg for arg in args if isinstance(arg, Tensor) and arg.shape == shape)
        return [Output(shape, x.dtype, next(map(memory_order, full_size), None))]

    def fields(self, *args: Any, **kwargs: Any) -> Fields:
        out, (x, y, first, second, scale) = args[0], self.as_pair(*args[1:])
        return {"out": out, **broadcasting.walk(out, x, y), **_formula(y, first, second, scale)}

    def save(self, *args: Any, **kwargs: Any) -> Saved:
        # Never the result, even where that would do: callers may change it in place.
        x, y, *formula = self.as_pair(*args[1:])
        return (x, y), formula

    def backward(self, *args: Any, **kwargs: Any) -> Sequence[Tensor | None]:
        return pair_gradients(*args)


class Elementwise(PairOp):
    schema = "elementwise(Tensor x, Tensor y, str first, str second, float scale=1.0) -> Tensor"

    def reference(
        self, x: Tensor, y: Tensor, first: str, second: str, scale: float = 1.0
    ) -> Tensor:
        return apply_pair(x, y, first, second, scale)

    def check(self, x: Tensor, y: Tensor, first: str, second: str, scale: float) -> None:
        if not ((first in BINARY and second in UNARY) or (first in UNARY and second in BINARY)):
            raise self.error(f"{_RULE}, but is {(first, second)}")
        if scale != 1 and "scale" not in (first, second):
            raise self.error(
                f"scale is {scale}, but ops {(first, second)} has no 'scale' to use it"
            )
        self.check_broadcast(x=x, y=y)

    def as_pair(self, *args: Any) -> tuple[Any, Any, str, str, float]:
        return args


class ElementwiseBackward(BackwardOp):
    """At most one operand is smaller than grad, in a way that `is_reducible` accepts."""

    schema = (
        "elementwise_backward(Tensor grad, Tensor x, Tensor? y, str first, str second, "
        "float scale, bool[2] wanted) -> (Tensor, Tensor)"
    )

    def reference(self, grad: Tensor, x: Tensor, y: Tensor | None, *rest: Any) -> tuple[Any, ...]:
        *formula, wanted = rest
        return gradients_of(lambda x, y: apply_pair(x, y, *formula), (x, y), grad, wanted)

    def kernel(self, grad: Tensor, x: Tensor, y: Tensor | None, *_: Any) -> Kernel | None:
        return Kernel.for_tensors("elementwise", "backward", grad, x, y)

    def outputs(self, grad: Tensor, x: Tensor, y: Tensor, *rest: Any) -> Sequence[Output | None]:
        *_, wanted = rest
        pairs = zip((x, y), wanted, strict=True)
        return [Output(operand.shape, grad.dtype) if flag else None for operand, flag in pairs]

    def fields(
        self,
        grad_x: Operand | None,
        grad_y: Operand | None,
        grad: Operand,
        x: Operand,
        y: Operand | None,
        first: str,
        second: str,
        scale: float,
        _: Sequence[bool],
    ) -> Fields:
        grad = grad.contiguous()
        written: dict[str, Operand | int | None] = {"grad_x": grad_x, "grad_y": grad_y}
        reduced = None
        for name, target in (("grad_x", grad_x), ("grad_y", grad_y)):
            if target is not None and target.size < grad.size:
                reduced = target
                written |= {name: None, "grad_reduced": target, "reduce_x": name == "grad_x"}
        walk = broadcasting.walk(grad, x, y, reduced)
        return {"grad": grad, **written, **walk, **_formula(y, first, second, scale)}


ELEMENTWISE = Elementwise()
_BACKWARD = ElementwiseBackward()


def pair_gradients(
    wanted: Sequence[bool], grad: Tensor, x: Tensor, y: Tensor | None, *formula: Any
) -> Sequence[Tensor | None]:
    """The gradients of `apply_pair`. Autograd sums one that is returned at the result's size."""
    shape = grad.shape
    if x.shape == shape and x.is_contiguous() and (y is None or y.shape in (shape, shape[-1:])):
        return _simple_gradients(wanted[:2], grad, x, y, *formula)
    # The kernel walks the result in contiguous order, so give it axes in their order in memory.
    order = memory_order(x if x.shape == shape or y is None else y.expand(shape))
    operands = [t if t is None else t[(None,) * (len(shape) - t.dim())] for t in (x, y)]
    views = [t if t is None else t.permute(order) for t in operands]
    grad = grad.permute(order)
    has_reduced = False
    shrink: list[Callable[..., Tensor]] = [Tensor.reshape, Tensor.reshape]
    for index, view in enumerate(views):
        if view is not None and wanted[index] and view.shape != grad.shape:
            if has_reduced or not broadcasting.is_reducible(view.shape, grad.shape):
                views[index], shrink[index] = view.expand(grad.shape), Tensor.sum_to_size
            else:
                has_reduced = True
    back = [order.index(axis) for axis in range(len(shape))]
    found = _simple_gradients(wanted[:2], grad, *views, *formula)
    return [
        to_shape(g.permute(back), t.shape) if g is not None and t is not None else None
        for g, t, to_shape in zip(found, (x, y), shrink, strict=True)
    ]


def _simple_gradients(wanted: Sequence[bool], grad: Tensor, *pair: Any) -> Sequence[Tensor | None]:
    """Leaves out the gradients that equal another tensor."""
    x, y, first, second, _ = pair
    if wanted[0] and wanted[1] and first == "add" and x.shape == y.shape:
        shared = _BACKWARD(grad, *pair, (True, False))[0]
        return shared, shared
    if wanted[0] and second == "add" and x.shape == grad.shape:
        return grad, _BACKWARD(grad, *pair, (False, True))[1] if wanted[1] else None
    return _BACKWARD(grad, *pair, wanted)


def elementwise(
    x: Tensor, y: Tensor, ops: Sequence[str], scale: float = 1.0, *, out: Tensor | None = None
) -> Tensor:
    """Two ops in one pass, with broadcasting.

    `ops` is in running order: ("add", "tanh") is tanh(x + y), and ("tanh", "mul") is x * tanh(y).
    One is add or mul; the other is scale, relu, tanh, sigmoid, silu, gelu or gelu_tanh.
    """
    if len(ops) != 2:
        raise ArgumentError(f"elementwise: {_RULE}, but is {ops!r}")
    return ELEMENTWISE(x, y, ops[0], ops[1], scale, out=out)
