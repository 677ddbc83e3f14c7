"""The parameters of a callable, also where it is one of torch's ops and has only a schema."""

import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from inspect import Parameter, Signature
from typing import Any

import torch

from fused.text.callables import own_name

_TYPES = {"Tensor": torch.Tensor, "number": float, "List[int]": list}
_TYPES |= {kind.__name__: kind for kind in (float, int, bool, str)}


def op_behind(function: Any) -> Any:
    """The op that a built-in or a custom op stands for, with all its overloads, or None."""
    if isinstance(function, torch.library.CustomOpDef):
        function = function._opoverload
    if isinstance(function, torch._ops.OpOverload):
        return function.overloadpacket
    if isinstance(function, torch._ops.OpOverloadPacket):
        return function
    home = getattr(function, "__objclass__", function)
    is_native = inspect.isbuiltin(function) or inspect.ismethoddescriptor(function)
    if is_native and (getattr(home, "__module__", None) or "").partition(".")[0] == "torch":
        return op_named(function.__name__)
    return None


@functools.cache
def op_named(name: str) -> Any:
    name = name.strip("_") if name.startswith("__") else name
    found = getattr(torch.ops.aten, name, None)
    return found if isinstance(found, torch._ops.OpOverloadPacket) else None


def signatures_of(function: Callable[..., Any]) -> list[Signature]:
    """One for each overload of an op. It is empty for a built-in that does not tell."""
    if isinstance(function, torch._ops.OpOverload):
        return _of_overloads((function,))
    if (op := op_behind(function)) is not None:
        return _of_overloads(tuple(getattr(op, name) for name in op.overloads()))
    try:
        is_module = isinstance(function, torch.nn.Module)
        return [_public(inspect.signature(function.forward if is_module else function))]  # type: ignore[attr-defined]
    except ValueError:
        return []


def _public(signature: Signature) -> Signature:
    """Without the likes of `_stacklevel`, after which a position would be the wrong one."""
    kept, has_gap = [], False
    for each in signature.parameters.values():
        if each.name == "_stacklevel":
            has_gap = True
        else:
            kept.append(each.replace(kind=max(each.kind, each.KEYWORD_ONLY)) if has_gap else each)
    return signature.replace(parameters=kept)


@functools.cache
def _of_overloads(overloads: tuple[Any, ...]) -> list[Signature]:
    found = []
    for schema in (each._schema for each in overloads):
        takes_tensors = any("Tensor" in str(each.type) for each in schema.arguments)
        if takes_tensors and not any(each.is_out for each in schema.arguments):
            with suppress(ValueError):  # It has a name such as `from`.
                found.append(Signature(list(map(_parameter, schema.arguments))))
    return found


def _parameter(argument: Any) -> Parameter:
    kind = str(argument.type)
    kind = kind.removeprefix("Optional[")[:-1] if kind.startswith("Optional[") else kind
    return Parameter(
        "input" if argument.name == "self" else argument.name,
        Parameter.KEYWORD_ONLY if argument.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
        default=argument.default_value if argument.has_default_value() else Parameter.empty,
        annotation=_TYPES.get(kind, Parameter.empty),
    )


def name_of_callable(function: Any) -> str:
    """`gelu` for torch's or for a Python function, and `mine.gelu` for a custom op."""
    op = op_behind(function)
    return own_name(function) if op is None else str(op).removeprefix("aten.")
