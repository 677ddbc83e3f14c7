"""The passes, in order."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fused.graph import rules
from fused.graph.chains.fusing import build_together, formulas_in, fuse_chains
from fused.graph.matching.driver import Outcome
from fused.graph.nodes.values import is_tensor, op_name, shape_key, value
from fused.graph.passes import rewrite
from fused.graph.replacing.replacements import Replacements
from fused.graph.rules.activations import LINEAR_BIAS
from fused.graph.tracing.guards import GUARD, packs_inputs
from fused.launch import tracing
from fused.launch.kernel_op import KernelOp
from fused.ops import instruction_set
from fused.runtime.base import native
from fused.runtime.base.roles import (
    SHAPES,
    Role,
    assign_roles,
    has_tag,
    is_foreign,
    is_pure,
    is_written,
    mark_written,
    reads_storage,
)
from fused.runtime.base.schedule import leaves
from fused.runtime.kernels import linear
from fused.runtime.kernels.precision import EXACT, Precision
from fused.runtime.lowering import normalise
from fused.runtime.lowering.attention import lower_attention, lower_spelled_attention
from fused.runtime.lowering.channels_last import lower_channels_last
from fused.runtime.lowering.convolutions import lower_convolutions
from fused.runtime.lowering.layouts import foresee_layouts, hide_new_layouts, mark_kept_layouts
from fused.runtime.lowering.positions import unfold_positions
from fused.runtime.lowering.products import Packer
from fused.runtime.lowering.ragged import lower_bags, lower_experts
from fused.runtime.lowering.recurrent import lower_recurrent_layers
from fused.runtime.lowering.rounding import fuse_rounding
from fused.runtime.lowering.widening import widen_half_types

_PRODUCTS = ("linear", "addmm", "mm", "matmul", "einsum")


@dataclass(frozen=True)
class Lowered:
    graph: Graph
    roles: dict[Node, Role]
    attributes: dict[Node, Any]  # what each get_attr node stood for when captured
    device: torch.device

    def writes(self, op: str) -> bool:
        """Whether a call changes an input ("placeholder") or the model's state ("get_attr")."""
        return is_written(*self.graph.find_nodes(op=op))

    @property
    def has_own_state(self) -> bool:
        """Whether a call writes to the model's tensors, or draws from a generator of its own."""
        held = [
            *self.attributes.values(),
            *(v for n in self.graph.nodes for v in n.kwargs.values()),
        ]
        return self.writes("get_attr") or any(isinstance(v, torch.Generator) for v in held)

    @property
    def leaves_a_linear_layer(self) -> bool:
        """Whether torch runs one, on the model's own weight."""
        products = (node for node in self.graph.nodes if op_name(node) in _PRODUCTS)
        return any(
            source in self.attributes or self.roles[source] is Role.CONSTANT
            for node in products
            if self.roles[node] >= Role.PLANNED and not isinstance(node.target, KernelOp)
            for source in node.all_input_nodes
            if is_tensor(source) and value(source).dim() == 2
        )

    @property
    def has_effects(self) -> bool:
        """Whether a call may write to anything, draw random numbers or run a user's own op."""
        return any(
            is_written(node) or is_foreign(node) or has_tag(node, torch.Tag.nondeterministic_seeded)
            for node in self.graph.nodes
        )


def lower(
    module: GraphModule, precision: Precision = EXACT, replacements: Replacements | None = None
) -> Lowered:
    """Takes over a captured module's graph, which is no longer fit to run through FX."""
    graph = module.graph
    for guard in graph.find_nodes(op="call_module", target=GUARD):
        graph.erase_node(guard)
    if packs_inputs(module):
        normalise.make_inputs_contiguous(graph)
    normalise.inline_mode_blocks(module)
    normalise.drop_idle_views(graph)
    normalise.name_constant_pads(graph)
    # A packed linear adds its own bias.
    stages = [stage for stage in rules.ALL if stage is not LINEAR_BIAS]
    rewrite(module, stages, replacements, trains=False)
    normalise.undo_private_writes(graph)
    normalise.split_linear_norms(graph)
    attributes = {n: operator.attrgetter(n.target)(module) for n in graph.find_nodes(op="get_attr")}
    mark_written(graph, attributes)

    is_native = any(_is_on_cpu(value(n)) for n in graph.nodes) and native.serves(
        torch.device("cpu")
    )
    fixed = {node for node, held in attributes.items() if is_native and _is_on_cpu(held)}
    parameters = {node for node in fixed if isinstance(attributes[node], torch.nn.Parameter)}
    has_inputs = bool(graph.find_nodes(op="placeholder"))
    if is_native and has_inputs and linear.beats_the_library(instruction_set()):
        roles = assign_roles(graph, fixed, parameters)
        if not any(map(reads_storage, graph.nodes)) and widen_half_types(graph, roles):
            roles = assign_roles(graph, fixed, parameters)
        _use_own_kernels(graph, roles, precision)
    for node in reversed(graph.nodes):
        is_idle = node.op == "get_attr" or (is_pure(node) and is_tensor(node))
        if is_idle and not node.users:
            graph.erase_node(node)
    if has_inputs:
        _generate_kernels(module, assign_roles(graph, fixed, parameters))
    attributes = {node: attributes[node] for node in graph.find_nodes(op="get_attr")}
    traced = (value(node) for node in graph.nodes)
    devices = {tensor.device for tensor in traced if isinstance(tensor, torch.Tensor)}
    device = min(devices, key=lambda d: d.type == "cpu", default=torch.device("cpu"))
    _note_shapes(graph)
    roles = assign_roles(graph, fixed, parameters)
    if is_native and has_inputs and device.type == "cpu":
        unfold_positions(roles)
    return Lowered(graph, roles, attributes, device)


def _generate_kernels(module: GraphModule, roles: dict[Node, Role]) -> None:
    """Last, since our own kernels take in the activations and masks around them."""

    def may_join(node: Node) -> bool:
        return roles.get(node) is Role.PLANNED and not is_written(node, *node.all_input_nodes)

    fuse_chains(module, Outcome(), may_join)
    if len({node.args[2] for node in formulas_in(module)}) > 1:
        build_together(module, trains=False, layout_of=foresee_layouts(module.graph))


def _note_shapes(graph: Graph) -> None:
    """They are all that planning needs of the fake tensors, which cannot be saved."""
    for node in graph.nodes:
        results = leaves(value(node))
        if all(isinstance(result, torch.Tensor) and not result.is_nested for result in results):
            node.meta[SHAPES] = [shape_key(result.shape) for result in results]
        elif node.op == "placeholder" and isinstance(value(node), torch.SymInt):
            node.meta[SHAPES] = [shape_key(results)]


def _is_on_cpu(held: object) -> bool:
    if not isinstance(held, torch.Tensor) or tracing.needs_plain_torch([held]):
        return False
    return held.device.type == "cpu"


def _use_own_kernels(graph: Graph, roles: dict[Node, Role], precision: Precision) -> None:
    packer = Packer(graph, roles, instruction_set(), precision)
    lower_bags(graph, packer)
    lower_experts(graph, packer)
    lower_recurrent_layers(graph, packer)
    mark_kept_layouts(graph)  # The passes above change no layout.
    # If an input is written, another may be the same memory, so no read may move earlier.
    packer.lower_linears(merge=not is_written(*graph.find_nodes(op="placeholder")))
    lower_convolutions(graph, packer)
    lower_channels_last(graph, roles)
    lower_attention(graph)
    lower_spelled_attention(graph, roles)
    fuse_rounding(graph, roles)
    hide_new_layouts(graph)
