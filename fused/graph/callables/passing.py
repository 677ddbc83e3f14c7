"""Hands one function's arguments to another, which may name them otherwise or take fewer."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from inspect import Parameter
from typing import Any

from torch import nn

from fused.errors import UsageError
from fused.graph.callables.arguments import Arguments
from fused.graph.callables.signatures import name_of_callable, signatures_of

Function = Callable[..., Any]
_FOR_THE_MODULE = ("self", "module")


def passing(function: Function, arguments: Arguments, module: nn.Module | None = None) -> Function:
    """`function`, to be called with the values of all `arguments`, or with others like them.

    Those that are the same as their defaults are left out if it has no use for them. If they were
    a module's, its further parameters get that module's attributes.
    """
    name, signatures = name_of_callable(function), signatures_of(function)
    parameters = list(signatures[0].parameters.values()) if len(signatures) == 1 else None
    if module is not None and parameters and parameters[0].name in _FOR_THE_MODULE:
        function, parameters, module = partial(function, module), parameters[1:], None
    if parameters is None or any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return _written_out(function, *_as_given(arguments), {})
    sources = {key: f"values[{i}]" for key, i in _matched(arguments, parameters, name).items()}
    attributes, held = {} if module is None else _attributes(module), {}
    for each in parameters:
        if each.name in sources or each.kind is each.VAR_KEYWORD:
            continue
        if (attribute := _attribute_for(each, attributes)) is not None:
            sources[each.name], held[each.name] = f"held[{each.name!r}]", attributes[attribute]
        elif each.default is each.empty:
            advice = (
                f", and the module has only {', '.join(attributes)}; "
                "to get the module itself, call the first parameter `module`"
            )
            raise UsageError(
                f"{name} takes {each.name}, which the call lacks{advice if attributes else ''}"
            )
    positional = []
    for each in parameters:
        if each.name not in sources or each.kind > each.POSITIONAL_OR_KEYWORD:
            break
        positional.append(sources.pop(each.name))
    return _written_out(function, positional, sources, held)


def _as_given(arguments: Arguments) -> tuple[list[str], dict[str, str]]:
    positions = [i for i, each in enumerate(arguments) if not each.is_keyword_only]
    while positions and arguments[positions[-1]].is_default:
        positions.pop()
    keywords = ((i, a) for i, a in enumerate(arguments) if a.is_keyword_only and not a.is_default)
    return [f"values[{i}]" for i in positions], {a.name: f"values[{i}]" for i, a in keywords}


def _matched(arguments: Arguments, parameters: Sequence[Parameter], name: str) -> dict[str, int]:
    """Required arguments go by position. The others go by name, or else by position."""
    slots = [each for each in parameters if each.kind is not each.VAR_KEYWORD]
    names, takes_any = {each.name for each in slots}, len(slots) < len(parameters)
    places = {
        each.name: i
        for i, each in enumerate(arguments)
        if (each.is_optional or each.is_keyword_only) and each.name in names
    }
    for i, argument in enumerate(arguments):
        if i in places.values():
            continue
        slot = slots[i] if i < len(slots) and slots[i].name not in places else None
        if slot and (slot.default is slot.empty or not argument.is_default):
            places[slot.name] = i
        elif not argument.is_default:
            if not (takes_any and argument.name):
                raise UsageError(
                    f"{name} has no parameter for {argument.name or f'argument {i + 1}'}"
                )
            places[argument.name] = i
    return places


def _attributes(module: nn.Module) -> dict[str, Any]:
    held = module._parameters | module._buffers | module._modules | vars(module)
    return {name: value for name, value in held.items() if not name.startswith("_")}


def _attribute_for(parameter: Parameter, attributes: Mapping[str, Any]) -> str | None:
    """The one of that name, or the only one that it is short for, as `eps` is for `ln_epsilon`."""
    name = parameter.name
    if name in attributes:
        return name
    longer = [key for key in attributes if any(word.startswith(name) for word in key.split("_"))]
    is_wanted = parameter.default is parameter.empty or name in ("eps", "epsilon")
    return longer[0] if is_wanted and len(longer) == 1 else None


def _written_out(
    function: Function, positional: list[str], keywords: Mapping[str, str], held: dict[str, Any]
) -> Function:
    """Gathering the arguments in a loop would take as long as a small op does."""
    named = ", ".join(f"{name!r}: {source}" for name, source in keywords.items())
    passed = ", ".join([*positional, *([f"**{{{named}}}"] if named else [])])
    call: Function = eval(
        f"lambda *values: function({passed})", {"function": function, "held": held}
    )
    return call
