"""Matrix products with a constant weight become launches on a packed one."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from fused.graph.nodes.values import is_tensor, value
from fused.launch.kernel_op import KernelOp
from fused.runtime.base.roles import Role, is_written
from fused.runtime.kernels.linear import LINEAR, LINEAR_ON_ANY_ROWS
from fused.runtime.kernels.narrow_linear import NARROW_LINEAR, WordPacking, byte_type
from fused.runtime.kernels.narrow_speed import why_not_multiply_in
from fused.runtime.kernels.precision import Precision
from fused.runtime.kernels.rounding import MAX_DEPTH, ROUND, Balance
from fused.runtime.kernels.weight_formats import PANEL_WIDTHS, FromWeights, Packing
from fused.runtime.lowering.activations import absorb_activation, activation_after
from fused.runtime.lowering.layouts import KEEPS_LAYOUT
from fused.runtime.lowering.normalise import arguments, insert, substitute
from fused.runtime.lowering.widening import before_widening

aten = torch.ops.aten
# In a smaller layer, rounding the input costs more than the narrow product saves.
_LEAST_DEPTH, _FEWEST_COLUMNS = 32, 16
_MOST_SLOTS = 4  # A rounded row has room for each layer that reads it.


def is_cpu_float(*nodes: object) -> bool:
    return all(
        is_tensor(node) and value(node).dtype == torch.float32 and value(node).device.type == "cpu"
        for node in nodes
    )


@dataclass(frozen=True)
class _Linear:
    node: Node
    x: Node
    weight: Node  # (columns, depth)
    bias: Node | None
    columns: int
    depth: int
    dtype: torch.dtype  # to pack it in
    rounds_input: bool  # to that type too

    @property
    def is_balanced(self) -> bool:
        return self.rounds_input and self.dtype == torch.int8

    @property
    def current_x(self) -> Any:
        """Lowering another layer may have replaced the node that was read as x."""
        return self.node.args[self.node.target is aten.addmm.default]


class Packer:
    """Lowers one graph. What it does to weights it adds as nodes, which are constants too."""

    def __init__(
        self, graph: Graph, roles: dict[Node, Role], instruction_set: str, precision: Precision
    ) -> None:
        self._graph, self._precision = graph, precision
        self._width, self._byte_type = PANEL_WIDTHS[instruction_set], byte_type(instruction_set)
        self._constants = {node for node, role in roles.items() if role is Role.CONSTANT}
        self._dynamic = {node for node, role in roles.items() if role is Role.DYNAMIC}
        self._packed: dict[tuple[object, ...], Node] = {}
        self._transposed: dict[Node, Node] = {}
        # Constants move above the first input, so that new ones can follow all that they need.
        self._body = next(node for node in graph.nodes if node.op in ("placeholder", "output"))
        for node in list(graph.nodes):
            if node in self._constants:
                self._body.prepend(node)

    def lower_linears(self, merge: bool) -> None:
        """With `merge`, layers that read the same input, such as Q, K and V, become one."""
        readers: dict[object, list[_Linear]] = defaultdict(list)
        for node in list(self._graph.nodes):
            if linear := self._read_linear(node):
                # Sharing a balance can cost accuracy, and saves little unless the input is rounded.
                keeps_apart = linear.dtype == torch.int8 and not linear.rounds_input
                may_share = merge and not (keeps_apart or is_written(linear.x))
                key = linear.x, linear.dtype, linear.rounds_input
                readers[key if may_share else linear].append(linear)
        for layers in readers.values():
            most = _MOST_SLOTS if layers[0].is_balanced else len(layers)
            for first in range(0, len(layers), most):
                self._lower_readers(layers[first : first + most])

    def is_constant(self, node: Node) -> bool:
        return node in self._constants

    def are_weights(self, *nodes: Node | None) -> bool:
        given = [node for node in nodes if node is not None]
        sized = is_cpu_float(*given) and all(value(node).numel() > 0 for node in given)
        return sized and self._constants.issuperset(given)

    def constant(self, target: Any, *args: Any) -> Node:
        return insert(self._body, target, *args, name="constant")

    def pack(
        self, weights: Sequence[Node], columns: int, depth: int, dtype: torch.dtype = torch.float32
    ) -> Node:
        return self._once(Packing(columns, depth, self._width, dtype), *weights)

    def _once(self, target: FromWeights, *sources: Node) -> Node:
        if (key := (target, *sources)) not in self._packed:
            self._packed[key] = self.constant(target, *sources)
        return self._packed[key]

    def pack_groups(self, weight: Node, groups: int, columns: int, depth: int) -> Node:
        """Each group, of `columns`, starts a new panel."""
        spare = -columns % self._width
        weight = self.constant(aten.reshape.default, weight, [groups, columns, depth])
        weight = self.constant(aten.constant_pad_nd.default, weight, [0, 0, 0, spare])
        weight = self.constant(aten.reshape.default, weight, [-1, depth])
        return self.pack([weight], groups * (columns + spare), depth)

    def _read_linear(self, node: Node) -> _Linear | None:
        if node.target is aten.linear.default:
            x, weight, bias = arguments(node).values()
        elif node.target in (aten.mm.default, aten.matmul.default):
            (x, weight), bias = arguments(node).values(), None
        elif node.target is aten.addmm.default:
            bias, x, weight, *factors = arguments(node).values()
            if factors != [1, 1]:
                return None
        else:
            return None
        if node in self._constants or not (is_cpu_float(x) and self.are_weights(weight, bias)):
            return None
        if value(weight).dim() != 2:
            return None
        weight = before_widening(weight)
        columns, depth = map(int, value(weight).shape)
        held = value(weight).dtype
        if node.target is not aten.linear.default:
            columns, depth = depth, columns
            if weight not in self._transposed:
                self._transposed[weight] = self.constant(aten.t.default, weight)
            weight = self._transposed[weight]
        if bias is not None and tuple(value(bias).shape) != (columns,):
            return None
        narrow = self._precision.product_type(held)
        suits = _LEAST_DEPTH <= depth <= MAX_DEPTH and columns >= _FEWEST_COLUMNS
        if narrow and suits and node not in self._dynamic and not why_not_multiply_in(narrow):
            return _Linear(node, x, weight, bias, columns, depth, narrow, rounds_input=True)
        dtype = self._precision.weight_type(held)
        return _Linear(node, x, weight, bias, columns, depth, dtype, rounds_input=False)

    def _lower_readers(self, layers: Sequence[_Linear]) -> None:
        rounded = self._round_input(layers) if layers[0].rounds_input else None
        groups: dict[_Linear | None, list[_Linear]] = defaultdict(list)
        for linear in layers:
            is_free = KEEPS_LAYOUT not in linear.node.meta and not is_written(linear.node)
            splits_a_panel = linear.is_balanced and linear.columns % self._width != 0
            is_merged = is_free and not splits_a_panel and not activation_after(linear.node)
            groups[None if is_merged else linear].append(linear)
        for group in groups.values():
            self._lower_group(group, rounded, tuple(map(layers.index, group)))

    def _round_input(self, layers: Sequence[_Linear]) -> Node:
        first, balance = layers[0], None
        if first.is_balanced:
            weights = (linear.weight for linear in layers)
            balance = self._once(Balance(first.depth, len(layers)), *weights)
        return insert(first.node, ROUND, first.current_x, None, balance, name="round")

    def _lower_group(
        self, group: Sequence[_Linear], rounded: Node | None, places: tuple[int, ...]
    ) -> None:
        first, columns = group[0], sum(linear.columns for linear in group)
        weights = [linear.weight for linear in group]
        op: KernelOp
        if rounded is None:
            is_ragged = first.node in self._dynamic and value(first.node).dim() == 2
            op, x, sizes = LINEAR_ON_ANY_ROWS if is_ragged else LINEAR, first.current_x, [columns]
            packed = self.pack(weights, columns, first.depth, first.dtype)
        else:
            op, x, sizes = NARROW_LINEAR, rounded, [columns, first.depth]
            balance: Any = rounded.args[2]
            dtype, sources = (
                (self._byte_type, [balance, *weights]) if balance else (first.dtype, weights)
            )
            packing = WordPacking(columns, first.depth, self._width, dtype, places)
            packed = self._once(packing, *sources)
        args = (x, packed, self._merged_bias(group), *sizes, absorb_activation(first.node))
        product = insert(first.node, op, *args, name="linear")
        if len(group) == 1:
            substitute(first.node, product)
            return
        start = 0
        for linear in group:
            part = insert(linear.node, aten.narrow.default, product, -1, start, linear.columns)
            substitute(linear.node, part)
            start += linear.columns

    def _merged_bias(self, group: Sequence[_Linear]) -> Node | None:
        if len(group) == 1 or not any(linear.bias for linear in group):
            return group[0].bias
        # Padding nothing, since `new_zeros` would count as following from a shape.
        some = next(linear.bias for linear in group if linear.bias)
        nothing = self.constant(aten.narrow.default, some, 0, 0, 0)
        parts = [
            linear.bias or self.constant(aten.constant_pad_nd.default, nothing, [0, linear.columns])
            for linear in group
        ]
        return self.constant(aten.cat.default, parts)
