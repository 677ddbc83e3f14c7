"""A place where the reference seems to stand, with the arguments that it would have there."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fused.graph.nodes.constants import constant
from fused.graph.nodes.values import example_size, is_tensor, value
from fused.graph.replacing.kernel import CheckedKernel
from fused.graph.replacing.matcher import Match, Matcher, is_same
from fused.graph.replacing.readings import is_computed
from fused.graph.replacing.templates import VECTORS, Blank, Template

Concrete = Callable[[Any], Any]
_MOST_MATCHES = _MOST_CHOICES = 16


@dataclass(frozen=True)
class Site:
    root: Node
    values: tuple[Any, ...]  # the graph's nodes, and plain values

    def at(self, concrete: Concrete) -> tuple[Any, ...]:
        """With a `Blank` for each tensor, and a number for each free size."""

        def stand_in(given: Any) -> Any:
            if isinstance(given, list):
                return list(map(stand_in, given))
            if not is_tensor(given):
                return concrete(value(given)) if isinstance(given, Node) else given
            return Blank.like(value(given), concrete)

        return tuple(map(stand_in, self.values))


def sites_at(root: Node, kernel: CheckedKernel, templates: list[Template]) -> list[Site]:
    """The likeliest first: `x + bias` also matches with its operands swapped."""
    found: dict[str, Site] = {}
    for template in templates:
        for match in itertools.islice(Matcher(template).matches(root, Match()), _MOST_MATCHES):
            for values in itertools.islice(_values(kernel, template, match), _MOST_CHOICES):
                if any(map(is_tensor, values)) and all(map(_can_be_passed, values)):
                    found.setdefault(repr(values), Site(root, values))

    def oddness(site: Site) -> list[int]:
        ranks = (value(each).ndim if is_tensor(each) else 0 for each in site.values)
        pairs = zip(kernel.signature.parameters, ranks, strict=True)
        return [rank if VECTORS.fullmatch(name) else -rank for name, rank in pairs if rank]

    return sorted(found.values(), key=oddness)


def _values(kernel: CheckedKernel, template: Template, match: Match) -> Iterator[tuple[Any, ...]]:
    """A plain parameter may be what the model has wherever the template has its guessed value."""
    choices = []
    for parameter, guess in zip(kernel.signature.parameters.values(), template.values, strict=True):
        if isinstance(guess, Node):
            seen = [match.nodes[guess]] if guess in match.nodes else []
        else:
            seen = [_plain(theirs) for ours, theirs in match.plain if is_same(ours, guess)]
            seen += [guess] if isinstance(guess, bool) else []
        seen += [] if parameter.default is parameter.empty else [parameter.default]
        choices.append({repr(each): each for each in seen}.values())
    return itertools.product(*choices)


def _plain(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return list(map(_plain, argument))
    number = constant(argument) if isinstance(argument, Node) else None
    return argument if number is None else number


def _can_be_passed(given: Any) -> bool:
    if isinstance(given, list | tuple):
        return not any(map(is_computed, given))
    return is_tensor(given) or not is_computed(given)


def example_sizes(size: Any) -> Any:
    """One that depends on the data gets some value."""
    known = example_size(size) if isinstance(size, torch.SymInt) else None
    return known if known is not None else _with_symbols(size, lambda _, hint: hint or 5)


def other_sizes() -> Iterator[Concrete]:
    """Small ones that tell the symbols apart, or else larger ones that keep their relations."""
    odd: dict[Any, int] = {}

    def small(symbol: Any, hint: int | None) -> int:
        unused = (n for n in itertools.count(3, 2) if n != hint and n not in odd.values())
        return odd.setdefault(symbol, next(unused))

    yield lambda size: _with_symbols(size, small)
    yield lambda size: _with_symbols(size, lambda _, hint: 2 * (hint or 5))


def _with_symbols(size: Any, choose: Callable[[Any, int | None], int]) -> Any:
    kinds = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
    if type(size) not in kinds:
        return size
    expression, hints = size.node.expr, size.node.shape_env.backed_var_to_val
    chosen = {
        symbol: choose(symbol, int(hints[symbol]) if symbol in hints else None)
        for symbol in sorted(expression.free_symbols, key=str)
    }
    return kinds[type(size)](expression.subs(chosen))
