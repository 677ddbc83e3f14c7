"""The vocabulary of a rule: what to look for, and what to put in its place."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fused.graph.nodes.calls import Call, read


@dataclass(frozen=True)
class Is:
    """An argument that must have this value."""

    expected: object


class Pattern:
    """An op, or one of several, with patterns for some of its arguments.

    A string binds an argument to a name, and must bind the same thing each time it appears.
    `label` binds the op's own node. The operands of add and mul match in either order.
    """

    def __init__(self, ops: str, label: str = "", /, **arguments: "Pattern | Is | str") -> None:
        self.ops = frozenset(ops.split("|"))
        self.label = label
        self.arguments = arguments

    def match(self, node: Any, bound: dict[str, Any]) -> Iterator[dict[str, Any]]:
        call = read(node)
        if call is None or call.name not in self.ops:
            return
        if self.label:
            bound = bound | {self.label: node}
        for arguments in _orders(call):
            partial = [bound]
            for parameter, pattern in self.arguments.items():
                argument = arguments[parameter]
                partial = [full for known in partial for full in _bind(pattern, argument, known)]
            yield from partial


class _AnyOp(Pattern):
    def match(self, node: Any, bound: dict[str, Any]) -> Iterator[dict[str, Any]]:
        yield bound


# For a rule that does its own matching. It must have a stage to itself.
ANY_OP = _AnyOp("*")


def _orders(call: Call) -> list[dict[str, Any]]:
    commutes = call.name == "mul" or (call.name == "add" and call["alpha"] == 1)
    if commutes and call["x"] is not call["y"]:
        return [call.arguments, call.arguments | {"x": call["y"], "y": call["x"]}]
    return [call.arguments]


def _bind(pattern: Pattern | Is | str, argument: Any, bound: dict[str, Any]) -> Iterable[Any]:
    if isinstance(pattern, Pattern):
        return pattern.match(argument, bound)
    if isinstance(pattern, Is):
        return [bound] if argument == pattern.expected else []
    return [bound | {pattern: argument}] if bound.get(pattern, argument) is argument else []


class Op:
    """A call to be added to the graph. Its arguments are nodes, plain values or other Ops."""

    def __init__(self, target: Any, *arguments: Any) -> None:
        self.target = target
        self.arguments = arguments

    def operands(self) -> Iterator[Node]:
        """The existing nodes that it reads."""
        for argument in self.arguments:
            for item in argument if isinstance(argument, list) else [argument]:
                if isinstance(item, Op):
                    yield from item.operands()
                elif isinstance(item, Node):
                    yield item


@dataclass(frozen=True)
class Replacement:
    """`op` gives the value of `root`. If an inner value is `kept`, it gives (root, kept)."""

    root: Node
    op: Op
    kept: Node | None = None
    is_kept_first: bool = False  # It gives (kept, root).


class Declined(Exception):  # noqa: N818  (An answer, not an error.)
    """A near miss. The message says why, in the terms of the user's model."""


@dataclass(frozen=True)
class Rule:
    """`rewrite(node, **bindings)` yields replacements for a match of `pattern`, best first.

    It yields nothing for code that is simply something else, and yields or raises Declined for
    a near miss. The driver checks users, mutation, and the result's shape, dtype and layout.
    """

    name: str
    pattern: Pattern
    rewrite: Callable[..., Iterator[Replacement | Declined]]
    refines: bool = False  # It adds to an op that an earlier rule made, which keeps the credit.
