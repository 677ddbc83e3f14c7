"""A plain record of a graph's tensor ops, taken before and after the rewrite."""

import math
import operator
from dataclasses import dataclass, field

import torch
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from fused.graph.matching.driver import graphs
from fused.graph.nodes.values import (
    UserKernel,
    describe_shape,
    example_size,
    is_packed,
    is_tensor,
    module_path,
    op_name,
    value,
)

# These return their input if they can, and a copy if they must.
_MAY_COPY = ("contiguous", "reshape", "flatten", "to")


@dataclass(frozen=True)
class Step:
    node: Node = field(repr=False)
    op: str
    path: str
    shape: str
    inputs: tuple[Node, ...] = field(repr=False)
    intermediate_bytes: int


@dataclass(frozen=True)
class Sketch:
    steps: tuple[Step, ...] = field(repr=False)

    @property
    def nodes(self) -> int:
        """Ops that give tensors. Size arithmetic and tuple indexing do not count."""
        return len(self.steps)

    @property
    def intermediate_bytes(self) -> int:
        """The sum of what the ops allocate on the example inputs, the model's outputs aside."""
        return sum(step.intermediate_bytes for step in self.steps)


def sketch(module: GraphModule) -> Sketch:
    returned = {_base(node) for node in module.graph.output_node().all_input_nodes}
    return Sketch(
        tuple(
            _step(node, returned)
            for child in graphs(module)
            for node in child.graph.nodes
            if isinstance(node.target, torch._ops.OpOverload | UserKernel) and _tensors(node)
        )
    )


def _step(node: Node, returned: set[Node]) -> Step:
    results = dict(enumerate(_tensors(node))) if _allocates(node) and node not in returned else {}
    for user in returned.intersection(node.users):
        if user.target is operator.getitem and isinstance(user.args[1], int):
            results.pop(user.args[1], None)
    size = sum(
        math.prod(example_size(n) or 0 for n in tensor.shape) * tensor.element_size()
        for tensor in results.values()
    )
    inputs = tuple(_producer(source) for source in node.all_input_nodes)
    shape = describe_shape(node) if is_tensor(node) else ""
    return Step(node, op_name(node), module_path(node), shape, inputs, size)


def _tensors(node: Node) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value(node)) if isinstance(leaf, torch.Tensor)]


def _producer(node: Node) -> Node:
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def _base(node: Node) -> Node:
    while isinstance(node.target, torch._ops.OpOverload) and not _allocates(node):
        node = node.all_input_nodes[0]
    return node


def _allocates(node: Node) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload):
        return True
    if not any(result.alias_info for result in node.target._schema.returns):
        return True
    source = node.all_input_nodes[0]
    if op_name(node) not in _MAY_COPY or not (is_tensor(node) and is_tensor(source)):
        return False
    before, after = value(source), value(node)
    return before.dtype != after.dtype or (is_packed(after) and not is_packed(before))
