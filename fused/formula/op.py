"""A formula as an op like the others, and its gradient as another."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fused.dispatching.autograd import Saved
from fused.dispatching.op import Differentiable, Gradient
from fused.formula import derivatives
from fused.formula.formulas import Formula
from fused.formula.reference import evaluate
from fused.formula.walk import Walk, frame_sizes, outputs_of, shape_of, walk
from fused.launch import tracing
from fused.launch.kernel import Kernel
from fused.launch.layout import Output
from fused.launch.plan import Fields
from fused.launch.routing import as_result, as_tuple, operands_of


class GeneratedOp(Differentiable):
    """Its kernel is printed for the layout of each call."""

    def walk(self, *args: Any) -> Walk:
        """From the outputs and then the arguments, with Operands for tensors."""
        raise NotImplementedError

    def is_served(self, *args: Any, **kwargs: Any) -> bool:
        raise NotImplementedError

    def kernel(self, *args: Any, **kwargs: Any) -> Kernel | None:
        if not self.is_served(*args):
            return None
        return self.walk(*operands_of(args, self.outputs(*args))).kernel


class _OfFormula(GeneratedOp):
    def __init__(self, formula: Formula) -> None:
        self.formula, self._inputs = formula, len(formula.inputs)
        super().__init__()

    def _has_types(self, inputs: Sequence[Tensor]) -> bool:
        return all(x.dtype == p.dtype for x, p in zip(inputs, self.formula.inputs, strict=True))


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
        grads, flags, origins = self._flowing(args[: self.returns], wanted)
        known = list(grads)
        if any(flags):
            known += as_tuple(self.gradient(*grads, *args[self.returns :], flags))
        return [known[origins[k]] if k in origins else None for k in range(self._inputs)]

    def kernels(self, args: Sequence[Any], wanted: Sequence[bool]) -> list[Kernel]:
        """That of a call, and that of its backward pass if any gradient is wanted."""
        results = [output.allocate(args[0].device) for output in self.outputs(*args)]
        grads, flags, _ = self._flowing(results, wanted)
        backward = self.gradient.kernel(*grads, *args, flags) if any(flags) else None
        return list(filter(None, (self.kernel(*args), backward)))

    def _flowing(
        self, grads: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> tuple[list[Tensor | None], tuple[bool, ...], Mapping[int, int]]:
        """The gradients that the kernel reads, the inputs that it writes one for, and `origins`."""
        varies = self.formula.varies_with
        given = tuple(k for k, grad in enumerate(grads) if grad is not None and varies[k])
        reached = sorted({k for output in given for k in varies[output] if wanted[k]})
        origins = derivatives.origins(self.formula, given, tuple(reached))
        flags = tuple(origins.get(k) == self.returns + k for k in range(self._inputs))
        return [grad if k in given else None for k, grad in enumerate(grads)], flags, origins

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
