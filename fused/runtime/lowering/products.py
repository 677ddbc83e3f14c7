"""Matrix products and convolutions with a constant weight become launches on a packed one."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from fused.graph.nodes import is_tensor, op_name, value
from fused.runtime.kernels.linear import CONVOLUTION, LINEAR, NO_ACTIVATION
from fused.runtime.kernels.weight_formats import Packing
from fused.runtime.lowering.normalise import arguments, insert, substitute
from fused.runtime.roles import Role, is_written

aten = torch.ops.aten
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}
_PLAIN_ACTIVATIONS = (aten.relu.default, aten.tanh.default, aten.sigmoid.default, aten.silu.default)
_RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)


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


class Packer:
    """Lowers one graph. What it does to weights it adds as nodes, which are constants too."""

    def __init__(self, graph: Graph, roles: dict[Node, Role], panel_width: int) -> None:
        self._graph, self._width = graph, panel_width
        self._constants = {node for node, role in roles.items() if role is Role.CONSTANT}
        self._packed: dict[tuple[Node, ...], Node] = {}
        self._transposed: dict[Node, Node] = {}
        # Constants move above the first input, so that new ones can follow all that they need.
        self._body = next(node for node in graph.nodes if node.op in ("placeholder", "output"))
        for node in list(graph.nodes):
            if node in self._constants:
                self._body.prepend(node)

    def lower_linears(self, merge: bool) -> None:
        """With `merge`, layers that read the same input, such as Q, K and V, become one."""
        groups: dict[Node | _Linear, list[_Linear]] = defaultdict(list)
        for node in list(self._graph.nodes):
            if linear := self._read_linear(node):
                alone = not merge or is_written(node, linear.x) or _activation_after(node)
                groups[linear if alone else linear.x].append(linear)
        for group in groups.values():
            self._lower_group(group)

    def lower_convolutions(self) -> None:
        """Their results are channels-last, which is what the next one wants."""
        for node in list(self._graph.nodes):
            if node.target in (aten.conv1d.default, aten.conv2d.default) and not is_written(node):
                x, weight, bias, step, padding, dilation, groups = arguments(node).values()
                if not (is_cpu_float(x) and self._are_weights(weight, bias)):
                    continue
                plain = groups == 1 and set(dilation) == {1} and node not in self._constants
                if plain and value(x).dim() == value(weight).dim():
                    self._lower_convolution(node, x, weight, bias, step, padding)

    def _are_weights(self, *nodes: Node | None) -> bool:
        given = [node for node in nodes if node is not None]
        sized = is_cpu_float(*given) and all(value(node).numel() > 0 for node in given)
        return sized and self._constants.issuperset(given)

    def _constant(self, target: Any, *args: Any) -> Node:
        return insert(self._body, target, *args, name="constant")

    def _pack(self, weights: Sequence[Node], columns: int, depth: int) -> Node:
        if (key := tuple(weights)) not in self._packed:
            self._packed[key] = self._constant(Packing(columns, depth, self._width), *weights)
        return self._packed[key]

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
        if node in self._constants or not (is_cpu_float(x) and self._are_weights(weight, bias)):
            return None
        if value(weight).dim() != 2:
            return None
        columns, depth = map(int, value(weight).shape)
        if node.target is not aten.linear.default:
            columns, depth = depth, columns
            if weight not in self._transposed:
                self._transposed[weight] = self._constant(aten.t.default, weight)
            weight = self._transposed[weight]
        if bias is not None and tuple(value(bias).shape) != (columns,):
            return None
        return _Linear(node, x, weight, bias, columns, depth)

    def _lower_group(self, group: Sequence[_Linear]) -> None:
        first, columns = group[0], sum(linear.columns for linear in group)
        packed = self._pack([linear.weight for linear in group], columns, first.depth)
        # An earlier group may have replaced the node that was read as x.
        x = first.node.args[first.node.target is aten.addmm.default]
        activation = _absorb_activation(first.node)
        args = (x, packed, self._merged_bias(group), columns, activation)
        product = insert(first.node, LINEAR, *args, name="linear")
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
        parts = [
            linear.bias or self._constant(aten.new_zeros.default, linear.weight, [linear.columns])
            for linear in group
        ]
        return self._constant(aten.cat.default, parts)

    def _lower_convolution(
        self, node: Node, x: Node, weight: Node, bias: Node | None, step: Any, padding: Any
    ) -> None:
        columns, channels, *size = map(int, value(weight).shape)
        axes = len(size)
        step, padding = (list(sizes) * (axes // len(sizes)) for sizes in (step, padding))
        weight = self._constant(aten.movedim.int, weight, 1, -1)
        weight = self._constant(aten.reshape.default, weight, [columns, -1])
        weight, bias = self._fold_batch_norm(node, weight, bias)
        packed = self._pack([weight], columns, channels * math.prod(size))
        x = insert(node, aten.movedim.int, x, 1, -1)
        if any(padding):
            margins = [margin for margin in reversed(padding) for _ in range(2)]
            x = insert(node, aten.constant_pad_nd.default, x, [0, 0, *margins])
        if axes == 1:
            x, size, step = insert(node, aten.unsqueeze.default, x, 1), [1, *size], [1, *step]
        args = (x, packed, bias, columns, _absorb_activation(node), size, step)
        result = insert(node, CONVOLUTION, *args, name="convolution")
        if axes == 1:
            result = insert(node, aten.squeeze.dim, result, 1)
        substitute(node, insert(node, aten.movedim.int, result, -1, 1))

    def _fold_batch_norm(self, node: Node, weight: Node, bias: Node | None) -> tuple[Node, Any]:
        norm = _only_user(node)
        if norm is None or norm.target is not aten.batch_norm.default or is_written(norm):
            return weight, bias
        _, gain, shift, mean, variance, training, _, eps, _ = arguments(norm).values()
        if training or not self._are_weights(gain, shift, mean, variance):
            return weight, bias
        scale = self._constant(aten.rsqrt.default, self._constant(aten.add.Scalar, variance, eps))
        scale = self._constant(aten.mul.Tensor, scale, gain or 1)
        bias = self._constant(aten.add.Tensor, self._constant(aten.neg.default, mean), bias or 0)
        bias = self._constant(aten.mul.Tensor, bias, scale)
        substitute(norm, node)
        column = self._constant(aten.unsqueeze.default, scale, 1)
        weight = self._constant(aten.mul.Tensor, weight, column)
        return weight, self._constant(aten.add.Tensor, bias, shift or 0)


def _only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _activation_after(node: Node) -> tuple[Node, str] | None:
    """The activation that is all that ever happens to a result, and its name in the kernel."""
    user = _only_user(node)
    if user is None or is_written(user):
        return None
    if user.target in _RESHAPES:
        return _activation_after(user)
    if user.target in _PLAIN_ACTIVATIONS:
        return user, op_name(user)
    if user.target in (aten.gelu.default, torch.ops.fused.gelu.default):
        named = arguments(user)
        return (user, _GELUS[named["approximate"]]) if named.get("bias") is None else None
    return None


def _absorb_activation(node: Node) -> str:
    found = _activation_after(node)
    if found is None:
        return NO_ACTIVATION
    activation, name = found
    substitute(activation, activation.all_input_nodes[0])
    return name
