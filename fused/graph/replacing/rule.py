"""Turns each pair of `replace` into a rule, and runs it ahead of our own."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch.fx import GraphModule, Node

from fused.errors import summary
from fused.graph import rules
from fused.graph.following.follower import warn_of
from fused.graph.matching.driver import NearMiss, Outcome, Stage, graphs, run_rules
from fused.graph.matching.patterns import ANY_OP, Declined, Op, Replacement, Rule
from fused.graph.nodes.values import is_tensor, value
from fused.graph.replacing import sites, trials
from fused.graph.replacing.kernel import CheckedKernel
from fused.graph.replacing.matcher import ExactMatcher, Match
from fused.graph.replacing.readings import is_computed, past_idle_ops
from fused.graph.replacing.replacements import Replacements
from fused.graph.replacing.sites import Concrete, Site
from fused.graph.replacing.templates import Blank, Template, Templates
from fused.text.units import count


def run_rules_with(
    module: GraphModule, stages: Sequence[Stage], replacements: Replacements, trains: bool
) -> Outcome:
    """A reference is looked for as it is written, and again each time that our rules have given
    the norms and activations of both graphs one spelling. Our other rules get what is left.
    """
    nodes = (node for child in graphs(module) for node in child.graph.nodes if is_tensor(node))
    tensors = [Blank.like(value(node), sites.example_sizes) for node in nodes]
    names: Counter[str] = Counter()
    own = []
    for kernel in replacements.kernels:
        names[name := f"replace {kernel.reference_name}"] += 1
        name += f" #{names[name]}" if names[name] > 1 else ""
        own.append(_UserRule(name, kernel, Templates(kernel, tensors), trains))
    # A small formula must not take apart a larger one that holds it.
    largest_first = sorted(own, key=lambda rule: -rule.size)
    levels = len(rules.SINGLE_OPS) + 1
    merged: list[Stage] = []
    for level, stage in enumerate(stages):
        merged += ((rule.at(stages[:level]),) for rule in largest_first if level < levels)
        merged.append(stage)
    outcome = run_rules(module, merged)
    for place, rule in enumerate(own):
        _report(rule, place, outcome, replacements)
    return outcome


def _report(rule: "_UserRule", place: int, outcome: Outcome, replacements: Replacements) -> None:
    """Warns, and tidies the near misses: each level meets a place anew, and its parts too."""
    placed = {fusion.path for fusion in outcome.fusions if fusion.rule == rule.name}
    misses = [each for each in reversed(outcome.near_misses) if each.rule == rule.name]
    refusals = list(
        {(m.path, m.source): m for m in misses if m.reason not in rule.mismatches}.values()
    )[::-1]
    settled = placed | {each.path for each in refusals}
    unlike = list({(m.path, m.source): m for m in misses if m.path not in settled}.values())[::-1]
    kernel, listed = rule.kernel, [*refusals, *unlike]
    if refusals:
        warn_of(
            f"replace: {kernel.name} is refused in {count(len(refusals), 'place')}, such as "
            f"{refusals[0].path or 'the model itself'}: {refusals[0].reason}"
        )
    if settled:
        replacements.findings.matched.add(place)
    else:
        nearest = next((f"{m.reason}, in {m.path}" if m.path else m.reason for m in unlike), "")
        why = rule.templates.unfit or nearest or rule.failure
        message = "matches nothing in the model" + (f": {why}" if why else "")
        replacements.findings.unmatched[place] = f"replace: {kernel.reference_name} {message}"
        listed = listed or [NearMiss(rule.name, "", "", f"it {message}")]
    outcome.near_misses[:] = [*(m for m in outcome.near_misses if m.rule != rule.name), *listed]


class _UserRule:
    def __init__(
        self, name: str, kernel: CheckedKernel, templates: Templates, trains: bool
    ) -> None:
        self.name, self.kernel, self.templates, self._trains = name, kernel, templates, trains
        self.mismatches: set[str] = set()  # the reasons that mean "this is another formula"
        self.failure = ""  # of the reference, which is of interest only if nothing matches
        self.size = max((len(each.module.graph.nodes) for each in templates.guessed(())), default=0)
        self._faults: dict[str, str] = {}

    def at(self, done: Sequence[Stage]) -> Rule:
        """For a graph that these stages have rewritten."""
        return Rule(self.name, ANY_OP, partial(self._rewrite, self.templates.guessed(done), done))

    def _rewrite(
        self, templates: list[Template], done: Sequence[Stage], root: Node
    ) -> Iterator[Replacement | Declined]:
        mismatch = ""
        for site in sites.sites_at(root, self.kernel, templates) if is_tensor(root) else ():
            results = self._results_at(site, done)
            if isinstance(results, str):
                mismatch = mismatch or results
            elif fault := self._fault_at(site):
                yield Declined(fault)
            else:
                kept = next((each for each in results if each is not root), None)
                call = Op(self.kernel, *site.values)
                yield Replacement(root, call, kept, is_kept_first=results[0] is not root)
        if mismatch:
            self.mismatches.add(mismatch)
            yield Declined(mismatch)

    def _results_at(self, site: Site, done: Sequence[Stage]) -> list[Node] | str:
        """The nodes that have the reference's results, or how the model differs from it.

        It is traced at two sets of sizes, since a number may equal a free size at one.
        """
        found = self._compare(site, done, sites.example_sizes)
        if isinstance(found, list) and site.at(sites.example_sizes) != site.at(
            next(sites.other_sizes())
        ):
            again = (self._compare(site, done, concrete) for concrete in sites.other_sizes())
            other = next((each for each in again if not isinstance(each, Exception)), None)
            if other is None:
                return "the reference cannot be traced at other sizes than the example's"
            if isinstance(other, str):
                return other and f"at other sizes than the example's, {other}"
        if isinstance(found, Exception):
            self.failure = f"on the operands that came nearest, it raises {summary(found)}"
            return ""
        return found

    def _compare(
        self, site: Site, done: Sequence[Stage], concrete: Concrete
    ) -> list[Node] | str | Exception:
        values = site.at(concrete)
        if any(size < 1 for each in values if isinstance(each, Blank) for size in each.shape):
            return ValueError("an operand is empty")
        if isinstance(template := self.templates.on(values, done), Exception):
            return template
        given = zip(template.values, site.values, strict=True)
        known = Match({ours: theirs for ours, theirs in given if isinstance(ours, Node)})
        matcher = ExactMatcher(template, concrete)
        for match in matcher.matches(site.root, known):
            results = [match.nodes.get(past_idle_ops(each)) for each in template.results]
            if all(results):
                return results  # type: ignore[return-value]
        return matcher.difference

    def _fault_at(self, site: Site) -> str:
        blanks = site.at(sites.example_sizes)
        gradients = [self._trains and is_tensor(x) and _needs_gradients(x) for x in site.values]
        if (key := repr((blanks, gradients))) not in self._faults:
            self._faults[key] = trials.fault_of(self.kernel, blanks, gradients)
        return self._faults[key]


def _needs_gradients(node: Node) -> bool:
    """A guess, since tracing does not keep the flag of a result. A call that differs is checked."""
    pending, seen = [node], {node}
    while pending:
        result = value(each := pending.pop())
        if isinstance(result, torch.Tensor) and result.requires_grad:
            return True
        if is_computed(each) and (not is_tensor(each) or result.is_floating_point()):
            pending += (source for source in each.all_input_nodes if source not in seen)
            seen.update(each.all_input_nodes)
    return False
