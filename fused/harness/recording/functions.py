"""Sees the calls of a Python function, under whatever name it was imported or stored."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any

Spy = Callable[[FunctionType, tuple[Any, ...], dict[str, Any]], Any]
_PLACEHOLDER = "the spy"


@contextmanager
def intercepted(function: FunctionType, spy: Spy) -> Iterator[None]:
    """Calls go to `spy`, with a twin of the function. Only its code is swapped, so all see it."""
    code, twin = function.__code__, twin_of(function, function.__globals__)
    relay = _relay(len(code.co_freevars))
    receiver = functools.partial(spy, twin)
    constants = tuple(receiver if each == _PLACEHOLDER else each for each in relay.co_consts)
    # Libraries read a forward's signature to choose what they pass.
    lacks_signature = "__signature__" not in vars(function)
    vars(function).setdefault("__signature__", inspect.signature(function))
    function.__code__ = relay.replace(co_consts=constants, co_name=code.co_name)
    try:
        yield
    finally:
        function.__code__ = code
        if lacks_signature:
            del vars(function)["__signature__"]


def twin_of(function: FunctionType, names: dict[str, Any]) -> FunctionType:
    """With `names` as its globals."""
    twin = FunctionType(
        function.__code__, names, function.__name__, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


@functools.cache
def _relay(cells: int) -> CodeType:
    """A function takes only code that has as many free variables as it has cells."""
    names = "".join(f"cell_{i}, " for i in range(cells))
    source = (
        f"def enclosing({names}):\n"
        "    def relay(*args, **kwargs):\n"
        f"        if False: [{names}]\n"
        f"        spy = {_PLACEHOLDER!r}\n"
        "        return spy(args, kwargs)\n"
        "    return relay"
    )
    scope: dict[str, Any] = {}
    exec(compile(source, "<record_calls>", "exec"), scope)
    code: CodeType = scope["enclosing"](*[None] * cells).__code__
    return code
