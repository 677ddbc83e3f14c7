"""A function in float64, which tells how much rounding costs it in its own type."""

import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map, tree_map_only


def in_float64(function: Callable[..., object]) -> Callable[..., object]:
    """With its parameters, the tensors that it closes over, and its own casts all in float64."""

    def widened(*arguments: Any) -> object:
        wide = tree_map_only(torch.Tensor, _wide_copy, arguments)
        with warnings.catch_warnings(action="ignore"), compiler_stance("force_eager"), _Widening():
            return function(*wide)

    return widened


def _wide_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.float64, copy=True) if tensor.is_floating_point() else tensor


class _Widening(TorchFunctionMode):
    _CASTS = (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16)

    def __init__(self) -> None:
        super().__init__()
        # Each tensor has one twin, which takes what is written to it. Holding it keeps its id.
        self._twins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        function = torch.Tensor.double if function in self._CASTS else function
        args, kwargs = tree_map(self._widen, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _widen(self, value: Any) -> Any:
        if isinstance(value, torch.dtype) and value.is_floating_point:
            return torch.float64
        if not (torch.is_tensor(value) and value.is_floating_point() and value.itemsize < 8):
            return value
        if id(value) not in self._twins:
            self._twins[id(value)] = value, value.double()
        return self._twins[id(value)][1]


def compiler_stance(stance: str) -> AbstractContextManager[object]:
    """So that a check compiles nothing, which would take seconds and change what is timed later."""
    # The compiler imports sympy, so without that nothing is compiled and we need not load it.
    return torch.compiler.set_stance(stance) if "sympy" in sys.modules else nullcontext()
