"""A capture once it is lowered, and the same as bytes, without the model's tensors."""

import importlib
import inspect
import io
import marshal
import pickle
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg
from torch.utils import _pytree as pytree

from fused.graph.following.follower import warn_of
from fused.graph.following.stores import is_strided, memory_of
from fused.graph.nodes.values import UserKernel
from fused.graph.replacing.replacements import Replacements
from fused.graph.tracing.guards import Guard, guard_of
from fused.launch.kernel_op import KernelOp
from fused.runtime.base.roles import SHAPES, WRITTEN, has_tag, is_foreign, is_written
from fused.runtime.kernels.narrow_speed import why_not_multiply_in
from fused.runtime.kernels.precision import EXACT, NARROW_FORMATS, Precision
from fused.runtime.lowering.pipeline import Lowered, lower

_SAVED_META = (SHAPES, WRITTEN, "nn_module_stack")


@dataclass(frozen=True)
class Program:
    lowered: Lowered
    guard: Guard
    inputs: pytree.TreeSpec
    outputs: pytree.TreeSpec

    @property
    def has_effects(self) -> bool:
        """Whether a run may do more than return results and write to its inputs."""
        return self.lowered.has_own_state or any(
            has_tag(node, torch.Tag.nondeterministic_seeded) or is_foreign(node)
            for node in self.lowered.graph.nodes
        )

    @classmethod
    def of(
        cls,
        captured: GraphModule,
        precision: Precision = EXACT,
        replacements: Replacements | None = None,
    ) -> "Program":
        lowered = lower(captured, precision, replacements)
        if (weights := precision.of_weights) and lowered.leaves_a_linear_layer:
            warn_of(
                f"some linear layers are not held as {weights}: only those that our CPU kernels "
                "run can be, and torch runs these"
            )
        elif (asked := precision.activations) and (
            why := why_not_multiply_in(NARROW_FORMATS[asked])
        ):
            warn_of(f"products are not in {asked}, as {why}; the weights are, and are widened")
        return cls(lowered, guard_of(captured), captured._in_spec, captured._out_spec)  # type: ignore[arg-type]


@dataclass(frozen=True)
class _Result:
    """Stands for a node among another's arguments."""

    name: str


def _nodes_of(graph: Graph) -> list[Any]:
    def stand_in(node: Node) -> Any:
        return _Result(node.name)

    return [(n.op, n.target, n.name, map_arg((n.args, n.kwargs), stand_in)) for n in graph.nodes]


def to_bytes(program: Program, objects: Sequence[Any]) -> bytes:
    """The tensors, classes and kernels among `objects` go by number. Others are literals."""
    lowered, stream = program.lowered, io.BytesIO()
    notes = [
        ({key: node.meta[key] for key in _SAVED_META if key in node.meta}, lowered.roles[node])
        for node in lowered.graph.nodes
    ]
    pickler = _Pickler(stream, objects)
    for node, held in lowered.attributes.items():
        is_state = is_written(node) or isinstance(held, nn.Parameter)
        if is_state and isinstance(held, Tensor) and pickler.persistent_id(held) is None:
            raise pickle.PicklingError(f"its tensor {node.target} is kept in an unknown place")
    attributes = {node.name: held for node, held in lowered.attributes.items()}
    # The runtime follows the weights itself.
    guard = vars(program.guard) | {"weights": [], "check_sizes": bare_size_check(program.guard)}
    graph = _nodes_of(lowered.graph), notes, attributes, lowered.device
    pickler.dump((*graph, guard, program.inputs, program.outputs))
    return stream.getvalue()


def from_bytes(data: bytes, objects: Sequence[Any]) -> Program:
    contents = _Unpickler(io.BytesIO(data), objects).load()
    nodes, notes, attributes, device, guard_state, inputs, outputs = contents
    (graph, made), roles = _graph_of(nodes), {}
    for node, (meta, role) in zip(made.values(), notes, strict=True):
        node.meta, roles[node] = meta, role
    bound = {made[name]: held for name, held in attributes.items()}
    guard = Guard.__new__(Guard)
    vars(guard).update(guard_state)
    return Program(Lowered(graph, roles, bound, device), guard, inputs, outputs)


def bare_size_check(guard: Guard) -> Callable[..., None]:
    """Export wraps the function that it generates, for Dynamo's sake."""
    return _unwrapped(guard.check_sizes)  # type: ignore[no-any-return]


def _unwrapped(check: Any) -> Any:
    inner = filter(inspect.isfunction, inspect.getclosurevars(check).nonlocals.values())
    return next(map(_unwrapped, inner), check)


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, objects: Sequence[Any]) -> None:
        super().__init__(stream)
        self._objects = objects

    def persistent_load(self, place: tuple[Any, ...]) -> Any:
        found, view = self._objects[place[0]], place[1:]
        if not view:
            return found
        return found.detach().as_strided(*view[:2], found.storage_offset() + view[2])


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, objects: Sequence[Any]) -> None:
        super().__init__(stream)
        self._objects, self._numbers = objects, dict[Any, int]()
        for number, held in enumerate(objects):
            if is_strided(held):
                self._numbers[memory_of(held), held.dtype] = number
                self._numbers.setdefault(held.untyped_storage(), number)
            elif isinstance(held, Tensor | torch.Generator | type | UserKernel):
                self._numbers[_identity(held)] = number

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        key = (memory_of(value), value.dtype) if is_strided(value) else _identity(value)
        if key in self._numbers:
            return (self._numbers[key],)
        if isinstance(value, torch.Generator):
            raise pickle.PicklingError("it draws from a generator that is kept in an unknown place")
        if not is_strided(value) or (number := self._numbers.get(value.untyped_storage())) is None:
            return None
        if (base := self._objects[number]).dtype != value.dtype:
            raise pickle.PicklingError("it holds one of its tensors under another dtype")
        return number, value.shape, value.stride(), value.storage_offset() - base.storage_offset()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, pytree.TreeSpec) and value.is_leaf():  # Its class warns if it is made.
            return pytree.tree_structure, (0,)
        if isinstance(value, torch._ops.HigherOrderOperator):
            return _higher_order, (value.name(),)
        if isinstance(value, GraphModule):  # A branch of torch.cond, or the like.
            held = (str(node.target) for node in value.graph.find_nodes(op="get_attr"))
            return _sub_graph, (
                _nodes_of(value.graph),
                {name: getattr(value, name) for name in held},
            )
        if isinstance(value, torch._ops.OpOverload):
            return _overload, (value.namespace, value._opname, value._overloadname)
        if isinstance(value, KernelOp):
            return _kernel_op, (type(value),)
        if isinstance(value, types.ModuleType):
            return importlib.import_module, (value.__name__,)
        if isinstance(value, types.FunctionType) and value.__code__.co_filename == "<string>":
            code = value.__code__  # Export generated it, to check the sizes.
            names = {n: held for n, held in value.__globals__.items() if n in code.co_names}
            return _generated, (marshal.dumps(code), names)
        return NotImplemented


def _identity(value: Any) -> int:
    """A traced op is given another Python object for the same generator."""
    return value._cdata if isinstance(value, torch.Generator) else id(value)  # type: ignore[attr-defined]


def _overload(namespace: str, name: str, overload: str) -> Any:
    return getattr(getattr(getattr(torch.ops, namespace), name), overload)


def _higher_order(name: str) -> Any:
    return getattr(torch.ops.higher_order, name)


def _sub_graph(nodes: list[Any], attributes: dict[str, Any]) -> GraphModule:
    return GraphModule(attributes, _graph_of(nodes)[0])


def _graph_of(nodes: list[Any]) -> tuple[Graph, dict[str, Node]]:
    graph, made = Graph(), dict[str, Node]()
    for op, target, name, given in nodes:
        args, kwargs = map_aggregate(given, lambda a: made[a.name] if isinstance(a, _Result) else a)
        made[name] = graph.create_node(op, target, args, kwargs, name)
    return graph, made


def _kernel_op(kind: type[KernelOp]) -> KernelOp:
    """Each has one instance, beside its class."""
    home = vars(importlib.import_module(kind.__module__))
    return next(held for held in home.values() if type(held) is kind)


def _generated(code: bytes, names: dict[str, Any]) -> types.FunctionType:
    return types.FunctionType(marshal.loads(code), names)
