"""The ways to read a node, so that a formula matches however its sums and products are grouped."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fused.graph.nodes.calls import PRIVATE_WRITE, Call, read
from fused.graph.nodes.constants import constant
from fused.graph.nodes.values import is_tensor, value

aten = torch.ops.aten
_MOST_TERMS = 5
_RESHAPES = ("view", "reshape", "_unsafe_view", "flatten", "unflatten", "view_as", "reshape_as")
# They change no value, or the result's dtype shows what they change.
_IDLE_OPS = (aten.alias.default, aten.contiguous.default, aten.clone.default)
_IDLE_ARGUMENTS = (
    "dtype",
    "inplace",
    "cudnn_enable",
    "cudnn_enabled",
    "pin_memory",
    "memory_format",
)
_END = 2**63 - 1


@dataclass(frozen=True)
class Terms:
    """Of a sum or a product, in any order. Its numbers are gathered into one."""

    name: str
    terms: tuple[Any, ...]


def is_computed(argument: Any) -> bool:
    """As opposed to a number or a size, even one that a node gives."""
    is_node = isinstance(argument, Node) and constant(argument) is None
    return is_node and isinstance(value(argument), torch.Tensor | tuple | list)


def idle_chain(argument: Any) -> list[Any]:
    """It, and then each that it is only a copy or a whole view of."""
    chain = [argument]
    while isinstance(node := chain[-1], Node) and _is_idle(node):
        chain.append(node.args[0])
    return chain


def past_idle_ops(argument: Any) -> Any:
    return idle_chain(argument)[-1]


def _is_idle(node: Node) -> bool:
    if node.target is aten.slice.Tensor and (call := call_of(node)):
        return (call["start"], call["end"], call["step"]) == (0, _END, 1)
    return node.target in _IDLE_OPS


def call_of(node: Node) -> Call | None:
    """As `read` gives it, but for any op. None for one that writes where others can see."""
    if (call := read(node)) is None:
        op = node.target
        if not isinstance(op, torch._ops.OpOverload):
            return None
        if op._schema.is_mutable and PRIVATE_WRITE not in node.meta:
            return None
        if op.namespace == "aten" and op._opname in _RESHAPES:
            return Call("reshape", {"x": node.args[0]})  # The result's shape says the rest.
        parameters = op._schema.arguments
        given = dict(zip((p.name for p in parameters), node.args, strict=False)) | node.kwargs
        name = op._opname.removesuffix("_") if op._schema.is_mutable else op._opname
        arguments = {p.name: given.get(p.name, p.default_value) for p in parameters}
        if op is aten.slice.Tensor:  # Tracers spell an open end in two ways.
            start, end = arguments["start"], arguments["end"]
            arguments |= {"start": start or 0, "end": _END if end is None else end}
        call = Call(f"{op.namespace}::{name}", arguments)
    kept = {name: each for name, each in call.arguments.items() if name not in _IDLE_ARGUMENTS}
    return Call(call.name, kept)


def _terms_of(node: Node) -> Terms | None:
    if (call := read(node)) is None or not is_tensor(node):
        return None
    x, y = call.arguments.get("x"), call.arguments.get("y")
    number = constant(y)
    if call.name == "mul" or (call.name == "add" and call["alpha"] == 1):
        return Terms(call.name, (x, y))
    if not value(node).is_floating_point():
        return None
    if call.name == "square" or (call.name == "pow" and number in (2, 3)):
        return Terms("mul", (x,) * int(number or 2))
    if call.name == "div" and number and call["rounding_mode"] is None:
        return Terms("mul", (x, 1 / number))
    if call.name == "sub" and number is not None and call["alpha"] == 1:
        return Terms("add", (x, -number))
    return None


def groupings_of(node: Node) -> list[Terms]:
    """Its own terms first, and last those with every inner sum or product opened up."""
    if (own := _terms_of(node)) is None:
        return []
    found = (_gathered(own.name, terms) for terms in _opened(own, _MOST_TERMS))
    return [own, *(each for each in found if each != own and len(each.terms) <= _MOST_TERMS)]


def _opened(own: Terms, depth: int) -> Iterator[tuple[Any, ...]]:
    def choices(term: Any) -> list[tuple[Any, ...]]:
        inner = _terms_of(term) if depth and is_computed(term) and len(term.users) == 1 else None
        is_open = inner and inner.name == own.name and own.terms.count(term) == 1
        deeper = _opened(inner, depth - 1) if inner and is_open else ()
        return [(term,), *(terms for terms in deeper if len(terms) <= _MOST_TERMS)]

    return (sum(parts, ()) for parts in itertools.product(*map(choices, own.terms)))


def _gathered(name: str, terms: tuple[Any, ...]) -> Terms:
    numbers = [number for number in map(constant, terms) if number is not None]
    if len(numbers) < 2:
        return Terms(name, terms)
    others = (each for each in terms if constant(each) is None)
    return Terms(name, (*others, math.prod(numbers) if name == "mul" else sum(numbers)))
