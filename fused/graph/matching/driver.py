"""Runs rules over a graph, and records what each did or why it would not."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch.fx import GraphModule, Node

from fused.graph.matching.patterns import Declined, Replacement, Rule
from fused.graph.matching.splice import Splicer
from fused.graph.nodes.calls import name_of
from fused.graph.nodes.values import module_path, op_name, source_line

Stage = Sequence[Rule]

# Ops that just run their sub-graph. Others, such as flex attention, compile or batch theirs.
_PLAIN_WRAPPERS = (
    "wrap_with_set_grad_enabled",
    "wrap_with_autocast",
    "tag_activation_checkpoint",
    "cond",
)


@dataclass(frozen=True)
class Fusion:
    """One fused op in the rewritten graph."""

    rule: str
    op: str
    path: str  # The module, as `named_modules` spells it.
    source: str  # file:line
    steps: tuple[str, ...]  # Every rule that had a part in it, in order.


@dataclass(frozen=True)
class NearMiss:
    """A place where a rule almost applied."""

    rule: str
    path: str
    source: str
    reason: str


@dataclass
class Outcome:
    fusions: list[Fusion] = field(default_factory=list)
    near_misses: list[NearMiss] = field(default_factory=list)
    # Each node removed or added -> the index of its fusion.
    members: dict[Node, int] = field(default_factory=dict)

    def absorb(self, nodes: Sequence[Node], fusion: Fusion) -> None:
        """Record a later fusion, which takes the place of those that any of its nodes were."""
        gone = {self.members[node] for node in nodes if node in self.members}
        kept = [index for index in range(len(self.fusions)) if index not in gone]
        if gone:
            places = {old: new for new, old in enumerate(kept)}
            self.members = {n: places.get(index, len(kept)) for n, index in self.members.items()}
        self.fusions = [*(self.fusions[index] for index in kept), fusion]
        self.members |= dict.fromkeys(nodes, len(kept))


def graphs(module: GraphModule) -> Iterator[GraphModule]:
    """The module, and the sub-graphs in which rules may run."""
    yield module
    for node in module.graph.find_nodes(op="get_attr"):
        wrappers = [user.target for user in node.users]
        if wrappers and all(_is_plain_wrapper(wrapper) for wrapper in wrappers):
            owner, _, name = str(node.target).rpartition(".")
            child = getattr(module.get_submodule(owner), name)
            if isinstance(child, GraphModule):
                yield from graphs(child)


def _is_plain_wrapper(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator) and target.name() in _PLAIN_WRAPPERS


def run_rules(module: GraphModule, stages: Sequence[Stage]) -> Outcome:
    """Sweep each graph once per stage. The caller recompiles."""
    outcome = Outcome()
    for child in list(graphs(module)):
        driver = _Driver(child)
        for stage in stages:
            driver.sweep(stage)
        for node in sorted(driver.fusions):
            outcome.members |= dict.fromkeys(driver.members[node], len(outcome.fusions))
            outcome.fusions.append(driver.fusions[node])
        outcome.near_misses += driver.near_misses
    return outcome


class _Driver:
    def __init__(self, module: GraphModule) -> None:
        self._graph = module.graph
        self._splicer = Splicer(module)
        self.members: dict[Node, list[Node]] = {}
        self.fusions: dict[Node, Fusion] = {}
        self.near_misses: list[NearMiss] = []

    def sweep(self, stage: Stage) -> None:
        by_op: dict[str | None, list[Rule]] = {}
        for rule in stage:
            for op in rule.pattern.ops:
                by_op.setdefault(op, []).append(rule)
        for node in list(self._graph.nodes):
            rules = by_op.get(name_of(node)) or by_op.get("*")
            if rules and not node._erased:
                self._visit(node, rules)

    def _visit(self, node: Node, rules: list[Rule]) -> None:
        reasons: dict[str, str] = {}
        for rule, attempt in _attempts(node, rules):
            try:
                if isinstance(attempt, Declined):
                    raise attempt
                removed, added = self._splicer.splice(attempt)
            except Declined as declined:
                reasons.setdefault(rule.name, str(declined))
            else:
                reasons.pop(rule.name, None)
                self._record(rule, node, removed, added)
                break
        for name, reason in reasons.items():
            self.near_misses.append(NearMiss(name, module_path(node), source_line(node), reason))

    def _record(self, rule: Rule, anchor: Node, removed: list[Node], added: list[Node]) -> None:
        earlier = [self.fusions.pop(node) for node in removed if node in self.fusions]
        main = next((node for node in added if op_name(node).startswith("fused.")), added[0])
        self.members[main] = removed + added
        for node in removed:
            self.members[main] += self.members.pop(node, ())
        steps = tuple(dict.fromkeys([*(s for fusion in earlier for s in fusion.steps), rule.name]))
        if rule.refines and earlier:
            self.fusions[main] = replace(earlier[0], steps=steps)
        else:
            place = module_path(anchor), source_line(anchor)
            self.fusions[main] = Fusion(rule.name, op_name(main), *place, steps)


def _attempts(node: Node, rules: list[Rule]) -> Iterator[tuple[Rule, Replacement | Declined]]:
    for rule in rules:
        for bindings in rule.pattern.match(node, {}):
            try:
                for attempt in rule.rewrite(node, **bindings):
                    yield rule, attempt
            except Declined as declined:
                yield rule, declined
