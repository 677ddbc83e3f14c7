"""Describes an op's gradient as data, for the native node in csrc/autograd/.

The description is found by watching the op's own `save` and `backward`, once for each layout. A
backward pass is regular if it is made of BackwardOps and views alone. Any other stays in Python.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fused import torch_compat
from fused.launch.routing import as_tuple
from fused.launch.tracing import tensors_in

if TYPE_CHECKING:
    from fused.dispatching.op import Differentiable

Values = Sequence[Tensor | None]
_NO_TENSOR = -1


@dataclass(frozen=True)
class Step:
    op: "Differentiable"
    args: tuple[Any, ...]
    result: Any


watched_steps: ContextVar[list[Step] | None] = ContextVar("watched_steps", default=None)


def node_name(op: "Differentiable") -> str:
    return "Fused" + op.name.title().replace("_", "")


def teach(op: "Differentiable", args: tuple[Any, ...], result: Any) -> None:
    """Have the native node record later calls like this one."""
    stand_ins, outputs = _told_apart(args), _told_apart(as_tuple(result))
    saved, constants = op.save(outputs if op.returns > 1 else outputs[0], *stand_ins)
    known = _numbered([*tensors_in(stand_ins), *outputs])
    slots = [_NO_TENSOR if tensor is None else known.get(id(tensor)) for tensor in saved]
    if None in slots:
        return
    positions = tuple(index for index, arg in enumerate(args) if isinstance(arg, Tensor))
    backward = _Backward(op, len(args), positions, tuple(constants))
    identity = repr((op.name, positions, slots, backward.constants))
    name = f"{node_name(op)}Backward"
    op.shortcut.remember_gradient(args, name, identity, [len(slots), *slots], backward)


@dataclass(frozen=True)
class _Backward:
    """`in_python` of Gradient in csrc/autograd/gradient.h."""

    op: "Differentiable"
    arguments: int
    positions: tuple[int, ...]  # of the arguments that are tensors
    constants: tuple[Any, ...]

    def __call__(self, wanted_bits: int, values: Values, plan: bool) -> tuple[Values, object]:
        if not plan:
            return self._run(wanted_bits, values), None
        values, steps = _told_apart(values), list[Step]()
        token = watched_steps.set(steps)
        try:
            results = self._run(wanted_bits, values)
        finally:
            watched_steps.reset(token)
        return results, _describe(values, steps, results)

    def _run(self, wanted_bits: int, values: Values) -> Values:
        wanted = [False] * self.arguments
        for bit, position in enumerate(self.positions):
            wanted[position] = bool(wanted_bits >> bit & 1)
        if not any(wanted) or all(grad is None for grad in values[: self.op.returns]):
            return (None,) * len(self.positions)
        found = self.op.backward(tuple(wanted), *values, *self.constants)
        return tuple(found[i] if wanted[i] and i < len(found) else None for i in self.positions)


def _describe(values: Values, steps: Sequence[Step], results: Values) -> object:
    """As read_backward_plan in csrc/autograd/backward.h takes it, or None if it is irregular."""
    values, launches = list(values), []
    for step in steps:
        sources = _sources(tensors_in(step.args), values)
        if sources is None or step.op.shortcut.table is None:
            return None
        launches.append((step.op.shortcut.table, step.args, sources))
        values += tensors_in(as_tuple(step.result))
    sources = _sources(results, values)
    return None if sources is None else (launches, sources)


def _sources(tensors: Values, values: Values) -> list[int] | None:
    known, words = _numbered(values), [len(tensors)]
    for tensor in tensors:
        if tensor is None or id(tensor) in known:
            words += [known.get(id(tensor), _NO_TENSOR), False, 0, 0]
            continue
        base = torch_compat.view_base(tensor)
        if base is None or id(base) not in known:
            return None
        if (base.dtype, base.storage_offset()) != (tensor.dtype, tensor.storage_offset()):
            return None
        words += [known[id(base)], True, tensor.dim(), *tensor.shape, tensor.dim()]
        words += tensor.stride()
    return words


def _numbered(values: Values) -> dict[int, int]:
    return {id(value): number for number, value in enumerate(values) if value is not None}


def _told_apart(args: Sequence[Any]) -> tuple[Any, ...]:
    """A tensor that was passed twice becomes two, and a list can no longer be changed."""
    return tuple(
        arg.detach() if isinstance(arg, Tensor) else tuple(arg) if isinstance(arg, list) else arg
        for arg in args
    )
