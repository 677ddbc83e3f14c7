"""Runs some of a graph's nodes under the formula tracer."""

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from fused.formula import aten
from fused.formula.errors import FormulaError, RefusedError, UnservedError
from fused.formula.expressions import Free, Shape, in_order, size_of
from fused.formula.primitives import FROM_LIBM
from fused.formula.programs import Program
from fused.formula.tracing import Traced, Tracer
from fused.graph.nodes.calls import name_of
from fused.graph.nodes.values import example_size, is_tensor, op_name, shape_key, value
from fused.launch import settings
from fused.ops.registry import OPS

# Only ops that are listed are replayed: a composite one might work a number out from a free size.
VIEWS = frozenset(
    ["unsqueeze", "squeeze", "view", "reshape", "expand", "slice", "select", "narrow", "flatten"]
)
SPLITS = frozenset(["split", "split_with_sizes", "chunk", "unbind"])
REDUCTIONS = frozenset(
    {"sum", "mean", "amax", "amin", "var", "std", "logsumexp", "linalg_vector_norm"}
    | {"softmax", "log_softmax"}
)
JOINS = frozenset(["cat", "concat", "stack"])
# Ours whose reference is a short elementwise chain, which a longer one may as well take in.
OUR_PAIRS = frozenset(["fused.elementwise", "fused.silu_mul"])
_ELEMENTWISE = frozenset(
    {*aten.ELEMENTWISE, "cast", "square", "clip", "relu6", "selu", "prelu", "log_sigmoid", "glu"}
    | {"__and__", "__or__", "__invert__", "and", "or", "invert", "getitem"}
) - {"detach", "fill", "zero", "rrelu_with_noise"}
# A step in these would show that half types are no longer rounded after every op.
_JUMPS = frozenset(
    {"lt", "le", "gt", "ge", "eq", "ne", "isinf", "nan_to_num", "sign", "sgn", "floor", "ceil"}
    | {"round", "trunc", "frac", "fmod", "remainder", "floor_divide", "isposinf", "isneginf"}
)
_KNOWN = VIEWS | SPLITS | REDUCTIONS | JOINS | OUR_PAIRS | _ELEMENTWISE
# A free size is traced as one of these and a distinct multiple, which no fixed size equals.
_STAND_IN = 1 << 12
# The last two are how torch refuses an op's arguments.
_REFUSALS = (FormulaError, RefusedError, UnservedError, RuntimeError, IndexError)


def kind_of(node: Node) -> str:
    name = name_of(node) or op_name(node)
    return name if name.startswith("__") else name.removesuffix("_")


def _is_torch_s(node: Node) -> bool:
    """A user's own function may well be called `relu`."""
    if node.op == "call_method" or isinstance(node.target, torch._ops.OpOverload):
        return True
    homes = (torch, torch.nn.functional, operator)
    return any(getattr(home, op_name(node), None) is node.target for home in homes)


def _tensors_of(node: Node) -> Sequence[Any]:
    result = value(node)
    return result if isinstance(result, tuple | list) else [result]


class Replayer:
    """One for each graph. What it finds about a node holds for all that are alike."""

    def __init__(self) -> None:
        self._free: dict[Hashable, Free] = {}
        self._joins: dict[Hashable, bool] = {}

    def shape(self, tensor: torch.Tensor) -> Shape:
        def size(key: Hashable) -> Any:
            if isinstance(key, int):
                return key
            return self._free.setdefault(key, Free(_STAND_IN + 2 * len(self._free) + 1, False))

        return tuple(map(size, shape_key(tensor.shape)))

    def can_join(self, node: Node) -> bool:
        if not node.op.startswith("call") or kind_of(node) not in _KNOWN or not _is_torch_s(node):
            return False
        sources = node.all_input_nodes
        if node.target is operator.getitem and kind_of(sources[0]) in SPLITS:
            return is_tensor(node) and self.can_join(sources[0])
        if not all(map(is_tensor, sources)) or not (is_tensor(node) or kind_of(node) in SPLITS):
            return False
        if not all(settings.backend_for(value(source).device) for source in sources):
            return False
        # Each new size is planned in Python, which takes longer than a short chain does.
        if any(example_size(size) is None for source in sources for size in value(source).shape):
            return False
        jumps = kind_of(node) in _JUMPS or node.kwargs.get("rounding_mode")
        if jumps and any(value(source).dtype.itemsize == 2 for source in sources):
            return False
        key = (node.target, repr(map_arg((node.args, node.kwargs), self._describe)))
        if key not in self._joins:
            try:
                self._joins[key] = not _is_slow(self._replay([node], sources)[1][node])
            except _REFUSALS:
                self._joins[key] = False
        return self._joins[key]

    def _describe(self, node: Node) -> Any:
        return value(node).dtype, value(node).device, shape_key(value(node).shape)

    def program(
        self, members: Sequence[Node], operands: Sequence[Node], results: Sequence[Node]
    ) -> Program | None:
        """None unless one launch computes the results from the operands."""
        try:
            tracer, values = self._replay(members, operands)
            program = Program.of([tracer.result(values[node]) for node in results], len(operands))
        except _REFUSALS:
            return None
        # Equal results would become one tensor, and a write to either would reach both.
        is_whole = len(program.launches) == 1 and len(set(program.results)) == len(results)
        return program if is_whole else None

    def _replay(
        self, members: Sequence[Node], operands: Sequence[Node]
    ) -> tuple[Tracer, dict[Node, Any]]:
        tracer, values = Tracer("a chain"), dict[Node, Any]()
        with tracer.tracing():
            for node in operands:
                values[node] = tracer.stand_in(value(node), self.shape(value(node)))
                values[node].is_aliased = False  # The caller has made sure of that for any write.
            for node in members:
                values[node] = _call(node, *map_arg((node.args, node.kwargs), values.__getitem__))
                self._check(values[node], node)
        if len(tracer.inputs) > len(operands):
            raise RefusedError("it makes a tensor of its own")
        return tracer, values

    def _check(self, traced: Any, node: Node) -> None:
        """It may have been captured under autocast, for instance."""
        found = traced if isinstance(traced, tuple | list) else [traced]
        for ours, theirs in zip(found, _tensors_of(node), strict=True):
            wanted = theirs.dtype, tuple(map(size_of, self.shape(theirs)))
            if not isinstance(ours, Traced) or (ours.dtype, tuple(ours.shape)) != wanted:
                raise RefusedError("it was captured with another result")


def _is_slow(traced: Any) -> bool:
    if not isinstance(traced, Traced) or traced.device.type != "cpu":
        return False
    return any(each.op in FROM_LIBM for each in in_order([traced.expr]))


def _call(node: Node, args: Any, kwargs: Any) -> Any:
    if node.op == "call_method":
        return getattr(args[0], str(node.target))(*args[1:], **kwargs)
    if kind_of(node) in OUR_PAIRS:
        return OPS[kind_of(node).removeprefix("fused.")].reference(*args, **kwargs)
    return node.target(*args, **kwargs)  # type: ignore[operator]
