"""One call's arguments by name, so that calls that are spelled differently come out alike."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter, Signature
from typing import Any

from torch import Tensor

_PLAIN = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class Argument:
    name: str  # empty if it has only a position
    value: Any
    is_keyword_only: bool = False
    is_optional: bool = False
    is_default: bool = False


Arguments = tuple[Argument, ...]


def named(signatures: Sequence[Signature], args: Any, kwargs: Mapping[str, Any]) -> Arguments:
    """By the first signature that fits, with its defaults. If none does, as they were passed."""
    kwargs = {name: value for name, value in kwargs.items() if name != "_stacklevel"}
    for signature in signatures:
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError:
            continue
        parameters = signature.parameters
        if len(signatures) == 1 or all(_fits(parameters[name], given[name]) for name in given):
            return tuple(each for p in parameters.values() for each in _arguments_for(p, given))
    return (*(Argument("", each) for each in args), *_keywords(kwargs))


def _fits(parameter: Parameter, value: Any) -> bool:
    """Enough to choose among an op's overloads."""
    kind = parameter.annotation
    if value is None or kind is parameter.empty:
        return not isinstance(value, Tensor)
    return all(isinstance(value, each) == (kind is each) for each in (Tensor, str))


def _arguments_for(parameter: Parameter, given: Mapping[str, Any]) -> Iterator[Argument]:
    name, default = parameter.name, parameter.default
    if parameter.kind is parameter.VAR_POSITIONAL:
        yield from (Argument("", each) for each in given.get(name, ()))
    elif parameter.kind is parameter.VAR_KEYWORD:
        yield from _keywords(given.get(name, {}))
    else:
        value, is_optional = given.get(name, default), default is not parameter.empty
        is_keyword_only = parameter.kind is parameter.KEYWORD_ONLY
        yield Argument(name, value, is_keyword_only, is_optional, _is_same(value, default))


def _keywords(kwargs: Mapping[str, Any]) -> Iterator[Argument]:
    return (Argument(name, kwargs[name], True, True) for name in sorted(kwargs))


def _is_same(value: Any, default: Any) -> bool:
    if isinstance(value, list | tuple) and isinstance(default, list | tuple):
        return len(value) == len(default) and all(map(_is_same, value, default))
    is_plain = type(value) in _PLAIN and type(value) is type(default)
    return value is default or (is_plain and value == default)
