"""Runs the graph once, and notes what it does as steps.

A node that cannot be planned is one step, which torch runs. If the shape of its result was traced,
planning goes on from there. If not, the result is a variable, until some op makes a tensor of a
traced shape from it.
"""

import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from fused.dispatching.op import OPS
from fused.formula import dispatch
from fused.graph.nodes.effects import allocates
from fused.launch import routing, settings, tracing
from fused.launch.backend import Backend
from fused.launch.kernel_op import KernelOp
from fused.launch.plan import LaunchPlan
from fused.runtime.base import native
from fused.runtime.base.roles import Role, is_written
from fused.runtime.base.schedule import (
    Buffer,
    Home,
    Launch,
    Layout,
    Schedule,
    Step,
    TorchCall,
    Variable,
    leaves,
    mapped,
    used_by,
)
from fused.runtime.base.sizes import NoRuleError, Tape
from fused.runtime.kernels import stand_ins
from fused.runtime.lowering.normalise import arguments
from fused.runtime.lowering.pipeline import Lowered
from fused.runtime.planning import out_variants
from fused.runtime.planning.recorded_values import (
    RecordedValues,
    are_plain,
    buffers_of,
    has_symbols,
    is_plain,
    shares_memory,
)
from fused.runtime.symbolic import integers
from fused.runtime.symbolic.operands import SymbolicTensor, actual

aten = torch.ops.aten


def _actual(nested: Any) -> Any:
    return mapped(nested, actual)


def _at_these_sizes(plan: LaunchPlan) -> LaunchPlan:
    return replace(plan, words=_actual(plan.words))


class Recorder:
    def __init__(
        self, lowered: Lowered, constants: Mapping[Node, Any], tape: Tape, device: torch.device
    ) -> None:
        self._lowered, self._device, self._is_native = lowered, device, native.serves(device)
        # Only the native loop can fill a launch's sizes in.
        self._values = RecordedValues(constants, tape, is_fixed=not self._is_native)
        self._variables: dict[Node, Variable] = {}
        self._steps: list[Step] = []

    def run(self, inputs: Sequence[Any]) -> tuple[Schedule, list[Any]]:
        """The schedule, and this call's outputs."""
        graph, values = self._lowered.graph, self._values.of
        placeholders = zip(graph.find_nodes(op="placeholder"), inputs, strict=True)
        homes = [self._admit(node, given) for node, given in placeholders]
        uses = Counter[Node]()
        for node, role in self._lowered.roles.items():
            if node.op == "call_function" and role is not Role.CONSTANT:
                self._visit(node, role)
                for source in node.all_input_nodes:
                    uses[source] += 1
                    if uses[source] == len(source.users):
                        del values[source]
        results = list(graph.output_node().args[0])  # type: ignore[arg-type]
        schedule = Schedule(homes, self._steps, self._escaping(results), self._values.setup)
        return schedule, list(_actual(self._values.read(results)))

    def _admit(self, node: Node, given: Any) -> Buffer | Variable | None:
        self._values.take_input(node, given, self._lowered.roles[node] is not Role.DYNAMIC)
        taken = self._values.of[node]
        if isinstance(taken, SymbolicTensor):
            return taken.place.buffer
        return None if type(given) is int else self._variable(node)

    def _variable(self, node: Node) -> Variable:
        return self._variables.setdefault(node, Variable(node.name))

    def _visit(self, node: Node, role: Role) -> None:
        assert callable(node.target)
        is_known = role <= Role.PLANNED and self._variables.keys().isdisjoint(node.all_input_nodes)
        with suppress(NoRuleError):
            if is_known and role is Role.PLANNED and self._launch_op(node):
                return
        given = self._values.read((node.args, node.kwargs))
        if is_known and node.target is operator.getitem:
            self._values.of[node] = operator.getitem(*given[0])
            return
        args, kwargs = _actual(given)
        result = node.target(*args, **kwargs)
        # Whether an op copies may turn on the sizes, which matters if either tensor is written.
        is_new = not shares_memory(result, given) and (
            allocates(node)
            or isinstance(node.target, KernelOp)
            or (is_known and not is_written(node))
        )
        with suppress(NoRuleError):
            if is_known and role is Role.SHAPE:
                self._values.take_folded(node, result)
                return
            if is_known and self._plan_result(node, result, is_new, args, kwargs):
                return
        self._leave_to_torch(node, role, result, is_new)

    def _plan_result(self, node: Node, result: Any, is_new: bool, args: Any, kwargs: Any) -> bool:
        """A view needs no step. A new tensor goes to the arena if the op can write there."""
        assert callable(node.target)
        writes = isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
        if result is None or (writes and result is args[0]):
            self._steps.append(TorchCall(node.name, node.target, self._operands(node)))
            self._values.of[node] = None if result is None else self._values.read(node.args[0])
            return True
        if writes or not are_plain(result):
            return False
        if is_new:
            return self._write_into_arena(node, result, args, kwargs)
        self._values.take_views(node, result)
        return True

    def _leave_to_torch(self, node: Node, role: Role, result: Any, is_new: bool) -> None:
        assert callable(node.target)
        given = node.args, node.kwargs
        operands = self._symbolic(given) if is_new else self._escaping(given)
        # A buffer is copied if it comes in another layout, and then no write would reach its alias.
        may_plan = role in (Role.PLANNED, Role.OPAQUE) and (is_new or not is_written(node))
        results: Any = None
        with suppress(NoRuleError):
            if may_plan and are_plain(result):
                results = buffers_of(self._values.take_new(node, result, Home.RESULT))
            elif isinstance(result, Tensor) and not result.numel():
                self._values.shapes.traced(node)  # So that a call in which it has elements differs.
        if results is None:
            self._values.of[node], results = result, self._variable(node)
        self._steps.append(TorchCall(node.name, node.target, operands, results))

    def _launch_op(self, node: Node) -> bool:
        """Run one of our own ops, if a kernel serves it."""
        op: Any = node.target
        given = node.args
        if isinstance(op, torch._ops.OpOverload) and op.namespace == "fused":
            op, given = OPS[op._opname], tuple(arguments(node).values())
        if gives_a_list := op is dispatch.FORWARD:
            op, given = op.resolve(*given)
        if not isinstance(op, KernelOp):
            return False
        args = self._values.read(given)
        inputs = tracing.tensors_in(args)
        if not all(is_plain(actual(t)) and t.device == self._device for t in inputs):
            return False
        if not op.is_served(*args) or (route := routing.find_route(op, _actual(args))) is None:
            return False
        op.check(*args)  # Again, so that other shapes are held to it.
        outputs = op.outputs(*args)
        plan = routing.make_plan(op, route.kernel, args, outputs)
        library = route.backend.library(route.kernel)
        if has_symbols(plan.words) and library.workspace_bytes(_at_these_sizes(plan)):
            return False  # The native loop has no scratch memory, and Python takes no symbols.
        results = [self._values.allocate_output(node.name, o, self._device) for o in outputs if o]
        job = stand_ins.PreparedLaunch(plan, [*inputs, *results])
        self._launch(node.name, job, route.backend, op.error)
        self._values.of[node] = tuple(results) if gives_a_list or results[1:] else results[0]
        return True

    def _write_into_arena(self, node: Node, result: Any, args: Any, kwargs: Any) -> bool:
        """`result`, `args` and `kwargs` are as torch saw them."""
        if not isinstance(result, Tensor) or Layout.of(result).span != result.nbytes:
            return False
        tensors = [t for t in leaves((args, kwargs)) if isinstance(t, Tensor) and t.numel()]
        if not all(is_plain(t) and t.device == self._device for t in (result, *tensors)):
            return False
        given = self._values.read((node.args, node.kwargs))
        out = self._values.take_new(node, result, Home.ARENA)
        if self._is_native and (job := self._stand_in(node, out, *given)):
            self._launch_small(node.name, job)
        elif copies := out_variants.as_copies(node.target, out, *given):
            for target, source in copies:
                self._copy(node.name, target, source)
        elif out_form := out_variants.out_form(node.target, result, args, kwargs):
            positional, named = self._operands(node)
            operands = positional, {**named, "out": self._values.view(out)}
            self._steps.append(TorchCall(node.name, out_form, operands))
        else:
            return False
        return True

    def _stand_in(
        self, node: Node, out: Tensor, args: Any, kwargs: Any
    ) -> stand_ins.PreparedLaunch | None:
        is_empty = any(isinstance(arg, Tensor) and not arg.numel() for arg in leaves(args))
        on_integers = None if is_empty else integers.STAND_INS.get(node.target)
        if on_integers and (job := on_integers(out, *args, **kwargs)):
            return job
        if node.target is aten.index.Tensor:
            x, indices = args
            known = all(self._lowered.roles[n] <= Role.SHAPE for n in leaves(node.args[1]) if n)
            # Activations are large, and 8 bytes an element is too much to keep.
            if not known or x.is_floating_point():
                return None
            place = (x.shape, x.stride(), indices)
            offsets = self._values.fold(node.name, out.shape, stand_ins.index_offsets, *place)
            return stand_ins.look_up(out, x, offsets)
        stand_in = stand_ins.STAND_INS.get(node.target)
        if stand_in is None or is_empty or has_symbols((args, kwargs)):
            return None
        return stand_in(out, *args, **kwargs)

    def _copy(self, name: str, target: Tensor, source: Tensor) -> None:
        if self._is_native and (job := stand_ins.copy(target, source)):
            self._launch_small(name, job)
        else:
            actual(target).copy_(actual(source))
            operands = (self._values.view(target), self._values.view(source))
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
                layout = Layout(operand.shape, operand.strides, operand.dtype)
                source, tensor = (
                    tensor,
                    self._values.allocate(f"{name} (copy)", layout, self._device),
                )
                self._copy(name, tensor, source)
            tensors.append(tensor)
        views = tuple(map(self._values.view, tensors))
        self._steps.append(Launch(name, backend, plan, views, error))
        backend.run(_at_these_sizes(plan), _actual(tensors), error)

    def _symbolic(self, nested: Any) -> Any:
        def stand_for(node: Node) -> Any:
            held = self._values.of[node]
            return self._variables.get(node) or mapped(held, self._values.view)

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
