"""Sees the calls of one of torch's ops, as a function, as a method, or through `torch.ops`."""

import functools
import inspect
import time
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fused.graph.callables.arguments import Arguments, named
from fused.graph.callables.signatures import op_behind, op_named, signatures_of
from fused.harness.recording.functions import twin_of

# It makes the call, and is told how to name its arguments. None means that it is another op's.
Note = Callable[[Callable[[], Any], Callable[[], Arguments | None]], Any]
_QUESTIONS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
_PROBES = 200


def is_op(function: Any) -> bool:
    return op_behind(function) is not None or _asks_the_modes(function)


def _asks_the_modes(function: Any) -> bool:
    """As the Python functions of `torch.nn.functional` do."""
    return inspect.isfunction(function) and "handle_torch_function" in function.__code__.co_names


class OpWatch(TorchFunctionMode):
    def __init__(self, of: Any, note: Note) -> None:
        super().__init__()
        self._of, self._note = of, note
        self._signatures = signatures_of(op_behind(of) or of)
        self._op = op_named(of.__name__) if _asks_the_modes(of) else op_behind(of)
        self._is_alias: dict[Any, bool] = {of: True}
        self._open: set[Any] = set()
        self._seen = 0

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self._seen += 1
        kwargs = kwargs or {}
        if (is_alias := self._is_alias.get(function)) is None:
            is_alias = self._op is not None and op_behind(function) is self._op
            self._is_alias[function] = is_alias
        if is_alias:
            call = functools.partial(function, *args, **kwargs)
            return self._note(call, lambda: self._named(function, args, kwargs))
        if type(function) is FunctionType and function not in self._open:
            is_plain = all(each in (torch.Tensor, torch.nn.Parameter) for each in types)
            if is_plain and _asks_the_modes(function):
                return self._look_inside(function, args, kwargs)
        return function(*args, **kwargs)

    def _look_inside(self, function: FunctionType, args: Any, kwargs: Any) -> Any:
        """A mode is off while it handles a call, which would hide the ops within this one."""
        self._open.add(function)
        try:
            with self:
                return _unasking(function)(*args, **kwargs)
        finally:
            self._open.discard(function)

    def _named(self, function: Any, args: Any, kwargs: Any) -> Arguments | None:
        if function is self._of or not _asks_the_modes(self._of):
            return named(self._signatures, args, kwargs)
        # A wrapper may order or mean its parameters otherwise than the op of its name does.
        given = named(signatures_of(function), args, kwargs)
        keywords = {each.name: each.value for each in given if not each.is_default}
        try:
            bound = self._signatures[0].bind(**keywords)
        except TypeError:
            return None
        return named(self._signatures, bound.args, bound.kwargs)

    def overhead(self) -> float:
        """About how many seconds it has added, by standing before every call of torch's."""
        seen, probe = self._seen, torch.empty(0)

        def seconds() -> float:
            started = time.perf_counter()
            for _ in range(_PROBES):
                probe.get_device()
            return (time.perf_counter() - started) / _PROBES

        plain = min(seconds() for _ in range(3))
        with self:
            return seen * (min(seconds() for _ in range(3)) - plain)


@functools.lru_cache(maxsize=256)
def _unasking(function: FunctionType) -> FunctionType:
    return twin_of(function, function.__globals__ | dict.fromkeys(_QUESTIONS, lambda *_: False))
