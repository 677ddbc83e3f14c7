"""What `elementwise`, `gelu` and `silu_mul` share. Their kernels are generated from formulas."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fused.dispatching.autograd import Saved
from fused.dispatching.op import Op
from fused.formula.expressions import Expr, in_order, make
from fused.formula.formulas import Formula, Port, Step
from fused.formula.op import GeneratedOp, op_of
from fused.formula.walk import Walk, outputs_of, walk
from fused.launch.kernel import ELEMENT_TYPES
from fused.launch.layout import Operand, Output
from fused.launch.plan import Fields
from fused.launch.tracing import tensors_in
from fused.ops.broadcasting import axes_within, result_shape


class PairOp(Op, GeneratedOp):
    """An elementwise op of one tensor, or of two that broadcast. They are its first arguments."""

    in_place = True

    def expression(self, *args: Any, **kwargs: Any) -> Expr:
        """Its result, from its arguments with expressions for the tensors and the float."""
        raise NotImplementedError

    def check_broadcast(self, **operands: Tensor) -> None:
        (x_name, x), (y_name, y) = operands.items()
        if result_shape(x.shape, y.shape) is None:
            raise self.error(
                f"{x_name} and {y_name} must broadcast together, "
                f"but have shapes {tuple(x.shape)} and {tuple(y.shape)}"
            )

    def is_served(self, *args: Any, **kwargs: Any) -> bool:
        dtype = args[0].dtype
        return dtype in ELEMENT_TYPES and all(x.dtype == dtype for x in tensors_in(args))

    def outputs(self, *args: Any, **kwargs: Any) -> Sequence[Output]:
        formula = self._formula(*args)
        return outputs_of(formula, formula.outputs, tensors_in(args))

    def walk(self, *args: Any) -> Walk:
        out, *operands = (arg for arg in args if isinstance(arg, Operand))
        return walk(self._formula(*args[1:]), [*operands, out])

    def fields(self, *args: Any, **kwargs: Any) -> Fields:
        return self.walk(*args).fields(_numbers(args))

    def save(self, *args: Any, **kwargs: Any) -> Saved:
        return tensors_in(args[1:]), (*_numbers(args), self._formula(*args[1:]).text)

    def backward(self, *args: Any, **kwargs: Any) -> Sequence[Tensor | None]:
        *given, formula = args
        return op_of(formula).backward(*given)

    def _formula(self, *args: Any) -> Formula:
        shapes = [arg.shape for arg in args if isinstance(arg, Tensor | Operand)]
        result = result_shape(*shapes) if shapes[1:] else shapes[0]
        assert result is not None

        def described(arg: Any) -> Hashable:
            if isinstance(arg, Tensor | Operand):
                return axes_within(arg.shape, result)
            return float if _is_number(arg) else arg

        return _formula_of(self, args[0].dtype, len(result), tuple(map(described, args)))


def _is_number(arg: Any) -> bool:
    return isinstance(arg, float | int)


def _numbers(args: Sequence[Any]) -> list[float]:
    return list(filter(_is_number, args))


@functools.lru_cache(maxsize=4096)
def _formula_of(op: PairOp, dtype: torch.dtype, rank: int, args: tuple[Any, ...]) -> Formula:
    """Among `args`, a tensor is its axes, and a number is `float`."""

    def stand_in(place: int, arg: Any) -> Any:
        if isinstance(arg, tuple):
            return make("input", attr=place)
        return make("number", attr=0) if arg is float else arg

    ordered = in_order([op.expression(*map(stand_in, range(len(args)), args))])
    port = functools.partial(Port, str(dtype).removeprefix("torch."), width=1)
    return Formula(
        sizes=(None,) * rank,
        row_axes=0,
        is_sliced=False,
        inputs=tuple(port(axes) for axes in args if isinstance(axes, tuple)),
        numbers=args.count(float),
        steps=tuple(Step(e.op, tuple(map(ordered.index, e.args)), e.attr) for e in ordered),
        outputs=(port(tuple(range(rank))),),
        results=(len(ordered) - 1,),
    )
