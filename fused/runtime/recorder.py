"""The first call with given shapes: runs the graph, and notes what it does as steps.

Layouts and aliases are observed on real tensors, not predicted, so the steps hold for any op.
"""

import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from fused.graph.effects import allocates
from fused.graph.following.stores import is_strided
from fused.launch import routing, settings, tracing
from fused.launch.backend import Backend
from fused.launch.kernel_op import KernelOp
from fused.ops.base.op import OPS
from fused.runtime import native, out_variants
from fused.runtime.kernels import stand_ins
from fused.runtime.lowering.normalise import arguments
from fused.runtime.lowering.pipeline import Lowered
from fused.runtime.roles import Role
from fused.runtime.schedule import (
    Buffer,
    Home,
    Launch,
    Layout,
    Schedule,
    Step,
    TorchCall,
    Variable,
    View,
    leaves,
    used_by,
)

aten = torch.ops.aten


def _is_plain(value: object) -> bool:
    """Whether an address, a shape, strides and a dtype say all there is to say about it."""
    if not isinstance(value, Tensor) or not is_strided(value):
        return False
    odd = value.is_neg() or value.is_conj() or value.is_quantized or value.is_nested
    return not odd and value.numel() > 0


class Recorder:
    def __init__(
        self, lowered: Lowered, constants: Mapping[Node, Any], device: torch.device
    ) -> None:
        self._lowered, self._device, self._is_native = lowered, device, native.serves(device)
        self._values = dict(constants)
        self._variables: dict[Node, Variable] = {}
        # A storage's buffer, and the buffer's start in it. Any other storage is a constant's.
        self._buffers: WeakKeyDictionary[Any, tuple[Buffer, int]] = WeakKeyDictionary()
        self._steps: list[Step] = []

    def run(self, inputs: Sequence[Any]) -> tuple[Schedule, list[Any]]:
        """The schedule, and this call's outputs."""
        graph = self._lowered.graph
        taken = {t.untyped_storage() for t in leaves(list(self._values.values())) if is_strided(t)}
        placeholders = zip(graph.find_nodes(op="placeholder"), inputs, strict=True)
        homes = [self._admit(node, given, taken) for node, given in placeholders]
        uses = Counter[Node]()
        for node, role in self._lowered.roles.items():
            if node.op == "call_function" and role is not Role.CONSTANT:
                self._visit(node, role)
                for source in node.all_input_nodes:
                    uses[source] += 1
                    if uses[source] == len(source.users):
                        del self._values[source]
        results = list(graph.output_node().args[0])  # type: ignore[arg-type]
        outputs = self._escaping(results)
        return Schedule(homes, self._steps, outputs), list(
            map_arg(results, self._values.__getitem__)
        )

    def _admit(self, node: Node, given: Any, taken: set[Any]) -> Buffer | Variable | None:
        self._values[node] = given
        if not isinstance(given, Tensor):
            return None
        if not _is_plain(given) or self._lowered.roles[node] is Role.DYNAMIC:
            return self._variables.setdefault(node, Variable(node.name))
        if given.untyped_storage() in taken:
            # The same memory under another storage, as the next call's inputs may be apart.
            alias = torch.from_dlpack(given.detach())
            given = self._values[node] = alias.as_strided(given.shape, given.stride())
        taken.add(given.untyped_storage())
        return self._adopt(node.name, given, Home.INPUT)

    def _visit(self, node: Node, role: Role) -> None:
        assert callable(node.target)
        args, kwargs = map_arg((node.args, node.kwargs), self._values.__getitem__)
        unplanned = role is Role.DYNAMIC or any(n in self._variables for n in node.all_input_nodes)
        if role is Role.PLANNED and not unplanned and self._launch_op(node):
            return
        result = self._values[node] = node.target(*args, **kwargs)
        if role is Role.SHAPE or (node.target is operator.getitem and not unplanned):
            return
        tensors = leaves(result)
        if role is Role.DYNAMIC or not all(map(_is_plain, tensors)):
            self._call_as_variable(node)
        elif not unplanned:
            self._plan_result(node, result, args, kwargs)
        elif len(tensors) == 1 and (allocates(node) or isinstance(node.target, KernelOp)):
            self._call_as_usual(node)
        else:
            self._call_as_variable(node)

    def _plan_result(self, node: Node, result: Any, args: Any, kwargs: Any) -> None:
        """A view needs no step. A new tensor goes to the arena if the op can write there."""
        sources = {t.untyped_storage(): t.dtype for t in leaves((args, kwargs)) if is_strided(t)}
        tensors = leaves(result)
        if all(sources.get(tensor.untyped_storage()) == tensor.dtype for tensor in tensors):
            if isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable:
                self._steps.append(TorchCall(node.name, node.target, self._operands(node)))
        elif len({tensor.untyped_storage() for tensor in tensors} - sources.keys()) < len(tensors):
            self._call_as_variable(node)
        elif not self._write_into_arena(node, result, args, kwargs):
            self._call_as_usual(node)

    def _call_as_usual(self, node: Node) -> None:
        assert callable(node.target)
        operands, result = self._operands(node), self._values[node]
        buffers = tuple(self._adopt(node.name, tensor, Home.RESULT) for tensor in leaves(result))
        results = buffers[0] if isinstance(result, Tensor) else buffers
        self._steps.append(TorchCall(node.name, node.target, operands, results))

    def _call_as_variable(self, node: Node) -> None:
        assert callable(node.target)
        if self._values[node] is None and self._lowered.roles[node] is Role.PLANNED:
            self._steps.append(TorchCall(node.name, node.target, self._operands(node)))
            return
        operands = self._escaping((node.args, node.kwargs))
        variable = self._variables[node] = Variable(node.name)
        self._steps.append(TorchCall(node.name, node.target, operands, variable))

    def _launch_op(self, node: Node) -> bool:
        """Run one of our own ops, if a kernel serves it."""
        op: Any = node.target
        given = node.args
        if isinstance(op, torch._ops.OpOverload) and op.namespace == "fused":
            op, given = OPS[op._opname], tuple(arguments(node).values())
        if not isinstance(op, KernelOp):
            return False
        args = map_arg(given, self._values.__getitem__)
        inputs = tracing.tensors_in(args)
        if not all(_is_plain(t) and t.device == self._device for t in inputs):
            return False
        if op.kernel(*args) is None or (route := routing.find_route(op, args)) is None:
            return False
        outputs = op.outputs(*args)
        results = [output.allocate(self._device) for output in outputs if output]
        for result in results:
            self._adopt(node.name, result, Home.ARENA)
        job = stand_ins.PreparedLaunch(
            routing.make_plan(op, route.kernel, args, outputs), [*inputs, *results]
        )
        self._launch(node.name, job, route.backend, op.error)
        self._values[node] = results[0] if len(results) == 1 else tuple(results)
        return True

    def _write_into_arena(self, node: Node, result: Any, args: Any, kwargs: Any) -> bool:
        if not isinstance(result, Tensor) or Layout.of(result).span != result.nbytes:
            return False
        tensors = [t for t in leaves((args, kwargs)) if isinstance(t, Tensor) and t.numel()]
        if not all(_is_plain(t) and t.device == self._device for t in (result, *tensors)):
            return False
        copies = out_variants.as_copies(node.target, result, args, kwargs)
        job = self._stand_in(node, result, args, kwargs) if self._is_native else None
        out_form = (
            None if copies or job else out_variants.out_form(node.target, result, args, kwargs)
        )
        if not (copies or job or out_form):
            return False
        self._adopt(node.name, result, Home.ARENA)
        if job:
            self._launch_small(node.name, job)
        elif copies:
            for target, source in copies:
                self._copy(node.name, target, source)
        elif out_form:
            positional, named = self._operands(node)
            operands = positional, {**named, "out": self._view(result)}
            self._steps.append(TorchCall(node.name, out_form, operands))
        return True

    def _stand_in(
        self, node: Node, result: Tensor, args: Any, kwargs: Any
    ) -> stand_ins.PreparedLaunch | None:
        if node.target is aten.index.Tensor:
            known = all(self._lowered.roles[n] <= Role.SHAPE for n in leaves(node.args[1]) if n)
            return stand_ins.fixed_index(result, *args) if known else None
        stand_in = stand_ins.STAND_INS.get(node.target)
        is_empty = any(isinstance(arg, Tensor) and not arg.numel() for arg in args)
        return stand_in(result, *args, **kwargs) if stand_in and not is_empty else None

    def _copy(self, name: str, target: Tensor, source: Tensor) -> None:
        if self._is_native and (job := stand_ins.copy(target, source)):
            self._launch_small(name, job)
        else:
            target.copy_(source)
            operands = (self._view(target), self._view(source))
            self._steps.append(TorchCall(name, Tensor.copy_, (operands, {})))

    def _launch_small(self, name: str, job: stand_ins.PreparedLaunch) -> None:
        backend = settings.backend_for(self._device)
        assert backend is not None
        # Only a look-up can refuse its data.
        self._launch(name, job, backend, lambda complaint: IndexError(f"{name}: {complaint}"))

    def _launch(
        self,
        name: str,
        job: stand_ins.PreparedLaunch,
        backend: Backend,
        error: Callable[[str], Exception],
    ) -> None:
        plan, tensors = job.plan, []
        for pointer in plan.pointers:
            operand, tensor = pointer.operand, job.slots[pointer.operand.slot]
            if operand.copied:
                source, tensor = tensor, tensor.new_empty_strided(operand.shape, operand.strides)
                self._adopt(f"{name} (copy)", tensor, Home.ARENA)
                self._copy(name, tensor, source)
            tensors.append(tensor)
        self._steps.append(Launch(name, backend, plan, tuple(map(self._view, tensors)), error))
        backend.run(plan, tensors, error)

    def _adopt(self, name: str, tensor: Tensor, home: Home) -> Buffer:
        buffer = Buffer(name, home, Layout.of(tensor), tensor.device)
        self._buffers[tensor.untyped_storage()] = buffer, int(tensor.storage_offset())
        return buffer

    def _view(self, value: Any) -> Any:
        """A tensor as a view of its buffer. Anything else, and a constant, stands as itself."""
        if not is_strided(value) or (found := self._buffers.get(value.untyped_storage())) is None:
            return value
        buffer, start = found
        return View(buffer, (value.storage_offset() - start) * value.itemsize, Layout.of(value))

    def _symbolic(self, nested: Any) -> Any:
        def stand_for(node: Node) -> Any:
            return self._variables.get(node) or map_aggregate(self._values[node], self._view)

        return map_arg(nested, stand_for)

    def _operands(self, node: Node) -> Any:
        return self._symbolic((node.args, node.kwargs))

    def _escaping(self, nested: Any) -> Any:
        """Values of which an alias may be kept where the planner cannot see it."""
        symbolic = self._symbolic(nested)
        for buffer in used_by(symbolic):
            if isinstance(buffer, Buffer) and buffer.home is Home.ARENA:
                buffer.home = Home.HEAP
        return symbolic
