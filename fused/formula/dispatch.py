"""The two torch ops through which every formula goes.

A call carries its formula as text, so a graph that holds one means the same in any process.
"""

from typing import Any

from torch import Tensor

from fused.dispatching.op import Schema
from fused.formula.op import FormulaGradient, FormulaOp, op_of
from fused.launch import routing

Call = tuple[FormulaOp | FormulaGradient, tuple[Any, ...]]


class _AnyFormula(Schema):
    def __init__(self) -> None:
        super().__init__()
        for key, method in {
            "Autograd": lambda op, args: op.above_autograd(args),
            "CompositeExplicitAutograd": routing.compute,
            "FuncTorchBatchedDecomposition": lambda op, args: op.reference(*args),
            "Fake": _allocate_only,
        }.items():
            self.implement(key, lambda args, method=method: _listed(method(*self.resolve(*args))))

    def resolve(self, *args: Any) -> Call:
        """The formula's own op, and the arguments as that takes them."""
        raise NotImplementedError

    def reference(self, *args: Any) -> list[Tensor]:
        op, given = self.resolve(*args)
        return _listed(op.reference(*given))


def _listed(result: Any) -> list[Tensor]:
    return [tensor for tensor in routing.as_tuple(result) if tensor is not None]


def _allocate_only(op: FormulaOp | FormulaGradient, args: tuple[Any, ...]) -> Any:
    op.check(*args)
    if not op.is_served(*args):
        return op.reference(*args)
    device = next(arg.device for arg in args if arg is not None)
    return tuple(output and output.allocate(device) for output in op.outputs(*args))


class Forward(_AnyFormula):
    schema = "formula(Tensor[] inputs, float[] numbers, str formula) -> Tensor[]"

    def resolve(self, *args: Any) -> tuple[FormulaOp, tuple[Any, ...]]:
        inputs, numbers, formula = args
        return op_of(formula), (*inputs, *numbers)


class Backward(_AnyFormula):
    """`tensors` are the gradients that are `given`, and then the inputs."""

    schema = (
        "formula_backward(Tensor[] tensors, float[] numbers, str formula, bool[] given, "
        "bool[] wanted) -> Tensor[]"
    )

    def resolve(self, *args: Any) -> Call:
        tensors, numbers, formula, given, wanted = args
        rest = iter(tensors)
        grads = [next(rest) if flag else None for flag in given]
        return op_of(formula).gradient, (*grads, *rest, *numbers, tuple(wanted))


FORWARD, BACKWARD = Forward(), Backward()
