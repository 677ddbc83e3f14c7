"""The `replace` argument, checked, with what the captures so far have found of it."""

import importlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from inspect import Signature
from typing import Any

import torch

from fused.errors import UsageError
from fused.graph.callables.passing import Function
from fused.graph.callables.signatures import name_of_callable, op_behind, signatures_of
from fused.graph.following.follower import warn_of
from fused.graph.replacing.kernel import CheckedKernel

Replace = Mapping[Function, Function] | None
# A function is stored as pickle stores it. An op is its name, and the module that defines it.
Stored = list[tuple[Any, Any]]


@dataclass
class Findings:
    """By each pair's place in `replace`."""

    matched: set[int] = field(default_factory=set)
    unmatched: dict[int, str] = field(default_factory=dict)  # in some graph, with what to say

    def add(self, other: "Findings") -> None:
        self.matched |= other.matched
        self.unmatched |= other.unmatched


class Replacements:
    def __init__(self, replace: Replace = None) -> None:
        if not isinstance(replace, Mapping | None):
            raise UsageError(f"replace is a dict, {{reference: kernel}}, not {replace!r:.60}")
        self.pairs = dict(replace or {})
        self.kernels = [_checked(*pair) for pair in self.pairs.items()]
        self.findings = Findings()

    def __bool__(self) -> bool:
        return bool(self.kernels)

    def warn_of_the_unmatched(self) -> None:
        """Call it once all of a model's graphs have been seen, since any one may have the match."""
        findings = self.findings
        for place, message in findings.unmatched.copy().items():
            del findings.unmatched[place]
            if place not in findings.matched:
                findings.matched.add(place)  # So that it is said once.
                warn_of(message)

    def stored(self) -> Stored:
        return [(_stored(reference), _stored(kernel)) for reference, kernel in self.pairs.items()]

    @classmethod
    def from_stored(cls, stored: Sequence[tuple[Any, Any]]) -> "Replacements":
        """The original has said what matches nothing."""
        opened = cls({_opened(reference): _opened(kernel) for reference, kernel in stored})
        opened.findings.matched = set(range(len(opened.kernels)))
        return opened


def _checked(reference: Any, kernel: Any) -> CheckedKernel:
    for role, each in (("reference", reference), ("kernel", kernel)):
        if isinstance(each, type) or not callable(each):
            raise UsageError(
                f"replace: the {role} must be a function of tensors, such as "
                f"`def rms_norm(x, weight, eps)`, not {each!r:.60}"
            )
    checked = CheckedKernel(reference, kernel, _signature(reference))
    parameters = checked.signature.parameters.values()
    try:
        checked.passing(kernel, [None if p.default is p.empty else p.default for p in parameters])
    except UsageError as error:
        raise UsageError(
            f"replace: the kernel must take what {checked.reference_name} does, but {error}"
        ) from None
    return checked


def _signature(reference: Function) -> Signature:
    for signature in signatures_of(reference)[:1]:
        parameters = signature.parameters.values()
        kept = [each for each in parameters if each.kind is not each.VAR_KEYWORD]
        if kept and not any(each.kind is each.VAR_POSITIONAL for each in kept):
            return signature.replace(parameters=kept)
    raise UsageError(
        f"replace: cannot tell what {name_of_callable(reference)} takes; "
        "wrap it in a function that names its parameters"
    )


def _stored(function: Any) -> Any:
    if op_behind(function) is None or not isinstance(function, _OP_TYPES):
        return function
    op = getattr(function, "_opoverload", function)
    return str(op), getattr(getattr(function, "_init_fn", None), "__module__", None)


_OP_TYPES = (torch.library.CustomOpDef, torch._ops.OpOverload, torch._ops.OpOverloadPacket)


def _opened(stored: Any) -> Any:
    if not isinstance(stored, tuple):
        return stored
    name, home = stored
    found: Any = torch.ops
    with suppress(ImportError):
        importlib.import_module(home or "torch")
    try:
        for part in name.split("."):
            found = getattr(found, part)
    except AttributeError:
        raise UsageError(
            f"the model calls the op {name}; import or load what defines it first"
        ) from None
    return found
