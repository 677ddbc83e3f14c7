"""Convolutions become launches, with the padding before and the batch norm and activation after.

Their results are channels-last, which is what the next one wants.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from fused.graph.nodes.values import value
from fused.runtime.base.roles import is_written
from fused.runtime.kernels.grouped import DEPTHWISE, GROUPED
from fused.runtime.kernels.linear import CONVOLUTION
from fused.runtime.lowering.activations import absorb_activation
from fused.runtime.lowering.normalise import arguments, insert, only_user, per_axis, substitute
from fused.runtime.lowering.products import Packer, is_cpu_float

aten = torch.ops.aten
_CONVOLUTIONS = (
    *(aten.conv1d.default, aten.conv1d.padding, aten.conv2d.default, aten.conv2d.padding),
    *(aten.convolution.default, aten.conv_transpose1d.default),
)


@dataclass(frozen=True)
class _Window:
    """Over two axes. A convolution over one has a height of 1."""

    size: list[int]
    step: list[int]
    dilation: list[int]
    margins: list[int]  # left, right, top, bottom


def lower_convolutions(graph: Graph, packer: Packer) -> None:
    for node in list(graph.nodes):
        if node.target not in _CONVOLUTIONS or is_written(node) or packer.is_constant(node):
            continue
        named = arguments(node)
        x, weight = named["input"], named["weight"]
        if not (is_cpu_float(x) and packer.are_weights(weight, named["bias"])):
            continue
        if (rank := value(x).dim()) != value(weight).dim():
            continue
        if not named.get("transposed", node.target is aten.conv_transpose1d.default):
            if rank in (3, 4):
                _lower(node, named, packer)
        elif rank == 3 and named["groups"] == 1 and per_axis(named["dilation"], 1) == [1]:
            _lower_transposed(node, named, packer)


def _lower(node: Node, named: dict[str, Any], packer: Packer) -> None:
    columns, channels, *size = map(int, value(named["weight"]).shape)
    x, window = _read_window(named, size)
    groups, depth = named["groups"], channels * math.prod(size)
    weight = packer.constant(aten.movedim.int, named["weight"], 1, -1)
    weight = packer.constant(aten.reshape.default, weight, [columns, depth])
    weight, bias = _fold_batch_norm(node, weight, named["bias"], packer)
    activation = absorb_activation(node)

    x = insert(node, aten.movedim.int, x, 1, -1)
    if len(size) == 1:
        x = insert(node, aten.unsqueeze.default, x, 1)
    is_depthwise = channels == 1 and columns == groups > 1
    if any(window.margins) and not is_depthwise:
        x = insert(node, aten.constant_pad_nd.default, x, [0, 0, *window.margins])
    call: tuple[Any, ...]
    if is_depthwise:
        weight = packer.constant(aten.t.default, weight)
        weight = packer.constant(aten.reshape.default, weight, [*window.size, columns])
        weight = packer.constant(aten.contiguous.default, weight)
        call = (
            DEPTHWISE,
            x,
            weight,
            bias,
            activation,
            window.step,
            window.dilation,
            window.margins,
        )
    elif groups == 1 and window.dilation == [1, 1]:
        packed = packer.pack([weight], columns, depth)
        call = (CONVOLUTION, x, packed, bias, columns, activation, window.size, window.step)
    else:
        packed = packer.pack_groups(weight, groups, columns // groups, depth)
        sizes = (window.size, window.step, window.dilation, groups)
        call = (GROUPED, x, packed, bias, columns, activation, *sizes)
    result = insert(node, *call, name=call[0].name)
    if len(size) == 1:
        result = insert(node, aten.squeeze.dim, result, 1)
    substitute(node, insert(node, aten.movedim.int, result, -1, 1))


def _lower_transposed(node: Node, named: dict[str, Any], packer: Packer) -> None:
    """Each input position starts `step` outputs, which a plain convolution gives as its columns."""
    channels, columns, size = map(int, value(named["weight"]).shape)
    step, start, extra = (per_axis(named[k], 1)[0] for k in ("stride", "padding", "output_padding"))
    taps, constant = math.ceil(size / step), packer.constant
    weight = constant(aten.constant_pad_nd.default, named["weight"], [0, taps * step - size])
    weight = constant(aten.reshape.default, weight, [channels, columns, taps, step])
    weight = constant(aten.permute.default, constant(aten.flip.default, weight, [2]), [3, 1, 2, 0])
    weight = constant(aten.reshape.default, weight, [step * columns, taps * channels])
    packed = packer.pack([weight], step * columns, taps * channels)
    bias = named["bias"] and constant(aten.repeat.default, named["bias"], [step])
    activation = absorb_activation(node)

    surplus = taps * step - size + start - extra  # outputs, past the last that is wanted
    more = math.ceil(max(-surplus, 0) / step)  # positions, if there are too few
    batch, _, length = value(named["input"]).shape
    positions = length + taps - 1 + more
    x = insert(
        node, aten.unsqueeze.default, insert(node, aten.movedim.int, named["input"], 1, -1), 1
    )
    if taps > 1 or more:
        x = insert(node, aten.constant_pad_nd.default, x, [0, 0, taps - 1, taps - 1 + more])
    call = (CONVOLUTION, x, packed, bias, step * columns, activation, [1, taps], [1, 1])
    result = insert(node, *call, name=CONVOLUTION.name)
    result = insert(node, aten.unflatten.int, result, 3, [step, columns])
    result.meta["val"] = value(node).new_empty(batch, 1, positions, step, columns)
    result = insert(node, aten.flatten.using_ints, result, 1, 3)
    result.meta["val"] = value(node).new_empty(batch, positions * step, columns)
    result = insert(node, aten.slice.Tensor, result, 1, start, -(surplus + more * step) or None)
    substitute(node, insert(node, aten.movedim.int, result, -1, 1))


def _read_window(named: dict[str, Any], size: list[int]) -> tuple[Node, _Window]:
    """And the input, from before any zeros were put around it."""
    axes, padding = len(size), named["padding"]
    step, dilation = per_axis(named["stride"], axes), per_axis(named["dilation"], axes)
    if padding == "same":
        totals = [gap * (taps - 1) for taps, gap in zip(size, dilation, strict=True)]
    else:
        totals = [2 * margin for margin in per_axis(0 if padding == "valid" else padding, axes)]
    margins = [side for total in totals[::-1] for side in (total // 2, total - total // 2)]
    margins += [0] * (4 - len(margins))
    x = named["input"]
    if x.target is aten.constant_pad_nd.default:
        source, added, fill = arguments(x).values()
        is_known = len(added) <= 2 * axes and all(type(n) is int and n >= 0 for n in added)
        if is_known and fill == 0 and not is_written(x, source):
            x = source
            for side, margin in enumerate(added):
                margins[side] += margin
    size, step, dilation = ([1, *sizes][-2:] for sizes in (size, step, dilation))
    return x, _Window(size, step, dilation, margins)


def _fold_batch_norm(
    node: Node, weight: Node, bias: Node | None, packer: Packer
) -> tuple[Node, Node | None]:
    norm, constant = only_user(node), packer.constant
    if norm is None or norm.target is not aten.batch_norm.default or is_written(norm):
        return weight, bias
    _, gain, shift, mean, variance, training, _, eps, _ = arguments(norm).values()
    if training or not packer.are_weights(gain, shift, mean, variance):
        return weight, bias
    scale = constant(aten.rsqrt.default, constant(aten.add.Scalar, variance, eps))
    scale = constant(aten.mul.Tensor, scale, gain or 1)
    bias = constant(aten.add.Tensor, constant(aten.neg.default, mean), bias or 0)
    bias = constant(aten.mul.Tensor, bias, scale)
    substitute(norm, node)
    weight = constant(aten.mul.Tensor, weight, constant(aten.unsqueeze.default, scale, 1))
    return weight, constant(aten.add.Tensor, bias, shift or 0)
