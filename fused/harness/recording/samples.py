"""Copies of a real call's arguments. Indices and masks could not be made up."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fused.checking import arrays
from fused.graph.callables.arguments import Arguments

_DEEPEST = 6


class Sample:
    """Parameters are shared and not copied, so a sample costs what the activations do."""

    def __init__(self, arguments: Arguments, module: nn.Module | None) -> None:
        self._arguments, self._module = arguments, module
        self._held = [list(_held(each.value, set(), 0)) for each in arguments]
        found = {id(x): x for held in (*self._held, _held(module, set(), 0)) for x in held}
        self._originals = list(found.values())
        self._copies: dict[int, Any] = {}
        self.nbytes = sum(_bytes_of(each) for each in self._originals)

    def take(self) -> tuple[Arguments, nn.Module | None]:
        with torch.inference_mode(False), torch.no_grad():
            self._copies = {id(each): self._copy_of(each) for each in self._originals}
            for each in filter(lambda each: isinstance(each, nn.Module), self._originals):
                self._part_from(self._copies[id(each)])
            arguments = tuple(
                each if each.is_default else replace(each, value=self._within(each.value))
                for each in self._arguments
            )
        return arguments, self._copies.get(id(self._module))

    def changed_object(self) -> str:
        """Call it after the call. The class of an argument that now holds other tensors, if any."""
        for argument, before in zip(self._arguments, self._held, strict=True):
            if list(map(id, _held(argument.value, set(), 0))) != list(map(id, before)):
                return type(argument.value).__name__
        return ""

    def untrack_written(self) -> None:
        """Call it after the call. A copy is a leaf, and autograd lets nothing write to one."""
        for original in self._originals:
            own = self._copies[id(original)]
            if (
                own is not original
                and type(own) is Tensor
                and own.requires_grad
                and arrays.is_array(own)
            ):
                own.requires_grad_(arrays.is_same(own, original))

    def _copy_of(self, held: Any) -> Any:
        if isinstance(held, nn.Module):
            return _shallow(held)
        if isinstance(held, nn.Parameter):
            return held
        if arrays.is_array(held):
            return arrays.copy_of(held)
        return held.copy() if isinstance(held, np.ndarray) else held.detach().clone()

    def _part_from(self, module: nn.Module) -> None:
        """So that racing the copy leaves the model's running statistics alone."""
        own = vars(module)
        own.pop("forward", None)  # It would call the original.
        for store in ("_buffers", "_modules"):
            own[store] = {name: self._copies.get(id(v), v) for name, v in own[store].items()}

    def _within(self, value: Any) -> Any:
        try:
            return copy.deepcopy(value, self._copies)
        except Exception:  # It holds a lock or a file, say, and is then shared.
            return arrays.map_arrays(value, lambda each: self._copies.get(id(each), each))


def _shallow(module: nn.Module) -> nn.Module:
    twin = object.__new__(type(module))  # `copy.copy` refuses a module with a parametrization.
    vars(twin).update(vars(module))
    return twin


def _held(value: Any, seen: set[int], depth: int) -> Iterator[Any]:
    """The tensors, arrays and modules, also those inside an object such as a cache."""
    if id(value) in seen or depth > _DEEPEST:
        return
    seen.add(id(value))
    if isinstance(value, Tensor | np.ndarray):
        yield value
    elif isinstance(value, nn.Module):
        yield from (*value.modules(), *value.buffers(), *value.parameters())
    else:
        members = value if isinstance(value, list | tuple) else ()
        if isinstance(value, Mapping):
            members = list(value.values())
        elif not (members or callable(value) or isinstance(value, type(torch))):
            members = list(getattr(value, "__dict__", {}).values())
        for each in members:
            yield from _held(each, seen, depth + 1)


def _bytes_of(held: Any) -> int:
    if isinstance(held, nn.Module | nn.Parameter):
        return 0
    if arrays.is_array(held):
        return int(arrays.memory_of(held).nbytes)
    return int(held.nbytes if isinstance(held, np.ndarray) else held.numel() * held.itemsize)
