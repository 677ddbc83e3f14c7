"""A formula as an op like the others, and its gradient as another."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused.formula.formulas import Formula
from fused.formula.reference import evaluate
from fused.formula.walk import Walk, frame_sizes, outputs_of, shape_of, walk
from fused.launch import tracing
from fused.launch.kernel import Kernel
from fused.launch.layout import Operand, Output
from fused.launch.plan import Fields
from fused.launch.routing import as_result, as_tuple
from fused.ops.base.autograd import Saved
from fused.ops.base.op import Differentiable, Gradient


class _OfFormula(Differentiable):
    def __init__(self, formula: Formula) -> None:
        self.formula, self._inputs = formula, len(formula.inputs)
        super().__init__()

    def walk(self, *args: Any) -> Walk:
        """From the outputs and then the arguments, with Operands for tensors."""
        raise NotImplementedError

    def is_served(self, *args: Any) -> bool:
        raise NotImplementedError

    def _has_types(self, inputs: Sequence[Tensor]) -> bool:
        return all(x.dtype == p.dtype for x, p in zip(inputs, self.formula.inputs, strict=True))

    def kernel(self, *args: Any) -> Kernel | None:
        if not self.is_served(*args):
            return None
        outputs = [
            o and Operand(0, tuple(o.shape), o.strides, o.dtype) for o in self.outputs(*args)
        ]
        given = [
            Operand(0, tuple(x.shape), x.stride(), x.dtype) if isinstance(x, Tensor) else x
            for x in args
        ]
        return self.walk(*outputs, *given).kernel

    def above_autograd(self, args: tuple[Any, ...]) -> Any:
        if (result := self.shortcut.call(args, None, False)) is not None:
            return self.with_gradients(*args) if result is True else result
        tensors = tracing.tensors_in(args)
        if all(map(tracing.is_unobserved, tensors)) or tracing.needs_plain_torch(tensors):
            return super().above_autograd(args)
        # Choosing a kernel would tie a trace to its sizes, and nothing is launched yet.
        if not self.is_served(*args):
            return self.reference(*args)
        if tracing.needs_gradients(tensors):
            return self.with_gradients(*args)
        return self.below_autograd(args)


class FormulaOp(_OfFormula):
    """It takes the formula's inputs and then its numbers."""

    name = "formula"

    def __init__(self, formula: Formula) -> None:
        self.returns = len(formula.outputs)
        super().__init__(formula)

    def overload(self, *args: Any) -> Any:
        inputs, numbers = args[: self._inputs], args[self._inputs :]
        return as_result(torch.ops.fused.formula.default(inputs, numbers, self.formula.text))

    def reference(self, *args: Any) -> Any:
        return as_result(evaluate(self.formula, args[: self._inputs], args[self._inputs :]))

    def check(self, *args: Any) -> None:
        formula, inputs = self.formula, args[: self._inputs]
        if (
            len(tracing.tensors_in(args)) != self._inputs
            or len(args) != self._inputs + formula.numbers
        ):
            raise self.error(f"it takes {self._inputs} tensors and {formula.numbers} numbers")
        has_ranks = all(x.dim() == len(p.axes) for x, p in zip(inputs, formula.inputs, strict=True))
        sizes = frame_sizes(formula, inputs) if has_ranks else []
        if not has_ranks or any(
            list(x.shape) != shape_of(formula, port, sizes)
            for x, port in zip(inputs, formula.inputs, strict=True)
        ):
            shapes = ", ".join(str(tuple(x.shape)) for x in inputs)
            raise self.error(f"the shapes {shapes} do not fit together as those it was traced with")

    def is_served(self, *args: Any) -> bool:
        return self._has_types(args[: self._inputs])

    def outputs(self, *args: Any) -> Sequence[Output]:
        return outputs_of(self.formula, self.formula.outputs, args[: self._inputs])

    def walk(self, *args: Any) -> Walk:
        inputs = args[self.returns : self.returns + self._inputs]
        return walk(self.formula, [*inputs, *args[: self.returns]])

    def fields(self, *args: Any) -> Fields:
        return self.walk(*args).fields(args[self.returns + self._inputs :])

    def save(self, result: Any, *args: Any) -> Saved:
        # The backward pass computes the rest again, from rows that it has in the cache.
        return args[: self._inputs], args[self._inputs :]

    def backward(self, wanted: Sequence[bool], *args: Any) -> Sequence[Tensor | None]:
        grads, flags = self._flowing(args[: self.returns], wanted)
        if not any(flags):
            return ()
        return as_tuple(self.gradient(*grads, *args[self.returns :], flags))

    def kernels(self, args: Sequence[Any], wanted: Sequence[bool]) -> list[Kernel]:
        """That of a call, and that of its backward pass if any gradient is wanted."""
        results = [output.allocate(args[0].device) for output in self.outputs(*args)]
        grads, flags = self._flowing(results, wanted)
        backward = self.gradient.kernel(*grads, *args, flags) if any(flags) else None
        return list(filter(None, (self.kernel(*args), backward)))

    def _flowing(
        self, grads: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> tuple[list[Tensor | None], tuple[bool, ...]]:
        """The gradients that reach any input, and the wanted inputs that one reaches."""
        flows = list(zip(grads, self.formula.varies_with, strict=True))
        reached = {k for grad, inputs in flows if grad is not None for k in inputs}
        flags = tuple(bool(wanted[k]) and k in reached for k in range(self._inputs))
        return [grad if inputs else None for grad, inputs in flows], flags

    @functools.cached_property
    def gradient(self) -> "FormulaGradient":
        return FormulaGradient(self.formula)


class FormulaGradient(_OfFormula, Gradient):
    """It takes each output's gradient or None, the inputs, the numbers, and which are wanted."""

    name = "formula_backward"

    def __init__(self, formula: Formula) -> None:
        self.returns, self._grads = len(formula.inputs), len(formula.outputs)
        super().__init__(formula)

    def _split(self, args: Sequence[Any]) -> tuple[Sequence[Any], ...]:
        end = self._grads + self._inputs
        return args[: self._grads], args[self._grads : end], args[end:-1], args[-1]

    def overload(self, *args: Any) -> Any:
        grads, inputs, numbers, wanted = self._split(args)
        present = [grad is not None for grad in grads]
        tensors = [*tracing.tensors_in(grads), *inputs]
        call = torch.ops.fused.formula_backward.default
        found = iter(call(tensors, numbers, self.formula.text, present, wanted))
        return as_result([next(found) if flag else None for flag in wanted])

    def reference(self, *args: Any) -> Any:
        grads, inputs, numbers, wanted = self._split(args)

        def of_wanted(*varied: Tensor) -> list[Tensor]:
            replacements = iter(varied)
            given = [next(replacements) if f else x for x, f in zip(inputs, wanted, strict=True)]
            results = zip(evaluate(self.formula, given, numbers), grads, strict=True)
            return [result for result, grad in results if grad is not None]

        varied = (x for x, flag in zip(inputs, wanted, strict=True) if flag)
        found = iter(torch.func.vjp(of_wanted, *varied)[1](tracing.tensors_in(grads)))
        return as_result([next(found) if flag else None for flag in wanted])

    def check(self, *args: Any) -> None:
        grads, inputs, numbers, _ = self._split(args)
        forward = op_of(self.formula.text)
        forward.check(*inputs, *numbers)
        sizes = frame_sizes(self.formula, inputs)
        for grad, port in zip(grads, self.formula.outputs, strict=True):
            if grad is not None and list(grad.shape) != shape_of(self.formula, port, sizes):
                raise self.error(f"a gradient of shape {tuple(grad.shape)} fits no output")

    def is_served(self, *args: Any) -> bool:
        grads, inputs, _, _ = self._split(args)
        ports = zip(grads, self.formula.outputs, strict=True)
        return self._has_types(inputs) and all(g is None or g.dtype == p.dtype for g, p in ports)

    def outputs(self, *args: Any) -> Sequence[Output | None]:
        _, inputs, _, wanted = self._split(args)
        outputs = outputs_of(self.formula, self.formula.inputs, inputs)
        return [output if flag else None for output, flag in zip(outputs, wanted, strict=True)]

    def walk(self, *args: Any) -> Walk:
        written, (grads, inputs, _, _) = args[: self.returns], self._split(args[self.returns :])
        given, wanted = (tuple(k for k, x in enumerate(xs) if x) for xs in (grads, written))
        return walk(self.formula, list(filter(None, (*grads, *inputs, *written))), given, wanted)

    def fields(self, *args: Any) -> Fields:
        return self.walk(*args).fields(self._split(args[self.returns :])[2])


@functools.lru_cache(maxsize=4096)
def op_of(text: str) -> FormulaOp:
    return FormulaOp(Formula.parse(text))
