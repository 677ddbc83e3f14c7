"""Finds the chains in a graph, and puts a formula in the place of each."""

import operator
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fused.formula.dispatch import FORWARD
from fused.graph.chains.regions import ATTEMPTS, Grower, Region, is_view
from fused.graph.chains.replay import OUR_PAIRS, Replayer, kind_of
from fused.graph.matching.driver import Fusion, Outcome, graphs
from fused.graph.matching.patterns import Declined, Op
from fused.graph.matching.splice import Splicer
from fused.graph.nodes.values import example_of, module_path, op_name, source_line, value
from fused.launch import settings
from fused.launch.backend import Backend
from fused.launch.errors import KernelUnavailableError
from fused.launch.kernel import Kernel

RULE = "formula"


def fuse_chains(
    module: GraphModule, outcome: Outcome, may_join: Callable[[Node], bool] = lambda _: True
) -> None:
    """Adds what it does to the outcome of the rules. The caller recompiles."""
    for child in list(graphs(module)):
        _fuse_graph(child, outcome, may_join)


def _fuse_graph(module: GraphModule, outcome: Outcome, may_join: Callable[[Node], bool]) -> None:
    splicer, replayer = Splicer(module), Replayer()
    grower = Grower(replayer, lambda n: splicer.is_pure(n) and may_join(n), _trained(module))
    for root in reversed(list(module.graph.nodes)):
        if root._erased or not grower.can_join(root) or is_view(root):
            continue
        for leaves_out in ATTEMPTS:
            region = grower.grow(root, leaves_out)
            if not region.pays or kind_of(root) in leaves_out:
                break
            if _replace(region, replayer, splicer, outcome):
                break


def _trained(module: GraphModule) -> set[Node]:
    """The values that require gradients, going by the example and the parameters."""
    found: set[Node] = set()
    for node in module.graph.nodes:
        held = operator.attrgetter(node.target)(module) if node.op == "get_attr" else value(node)
        if isinstance(held, torch.Tensor) and not held.is_floating_point():
            continue
        is_fed = isinstance(held, torch.Tensor | tuple | list) and found & {*node.all_input_nodes}
        if is_fed or getattr(held, "requires_grad", False) is True:
            found.add(node)
    return found


def _replace(region: Region, replayer: Replayer, splicer: Splicer, outcome: Outcome) -> bool:
    program = replayer.program(region.members, region.operands, region.results)
    if program is None:
        return False
    launch, first = program.launches[0], len(region.operands)
    inputs = [region.operands[k] for k in launch.sources]
    olds = dict(zip(region.results, (k - first for k in program.results), strict=True))
    op = Op(FORWARD.overload, inputs, list(launch.numbers), launch.op.formula.text)
    place = module_path(region.members[-1]), source_line(region.members[-1])
    kinds = [kind_of(node) for node in region.members if not is_view(node)]
    try:
        added = splicer.splice_region(region.members, olds, op)
    except Declined:
        return False
    steps = (kind.removeprefix("fused.") if kind in OUR_PAIRS else kind for kind in kinds)
    fusion = Fusion(RULE, op_name(added[0]), *place, (*dict.fromkeys(steps), RULE))
    outcome.absorb([*region.members, *added], fusion)
    return True


def formulas_in(module: GraphModule) -> Any:
    return module.graph.find_nodes(op="call_function", target=FORWARD.overload)


def build_together(
    module: GraphModule, trains: bool, layout_of: Callable[[Node], Any] = example_of
) -> None:
    """Compiles the formulas side by side, for the example's layouts, and alike ones once."""
    wanted: dict[Kernel, Backend] = {}
    for child in graphs(module):
        trained = _trained(child) if trains else set()
        for node in formulas_in(child):
            op, args = FORWARD.resolve(list(map(layout_of, node.args[0])), *node.args[1:])
            backend = settings.backend_for(value(node.args[0][0]).device)
            flags = [x in trained for x in node.args[0]]
            if backend is not None:
                wanted |= dict.fromkeys(op.kernels(args, flags), backend)

    def prepare(kernel: Kernel) -> None:
        with suppress(KernelUnavailableError):  # The first call says so.
            wanted[kernel].prepare(kernel)

    if wanted:
        with ThreadPoolExecutor(max(torch.get_num_threads(), 2)) as builders:
            list(builders.map(prepare, wanted))
