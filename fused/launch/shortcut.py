"""Builds csrc/shortcut/ and hands it plans to replay.

It only saves time on small calls. Without Python's headers, or if it does not build against this
torch, the same kernels are launched from Python.
"""

import contextlib
import ctypes
import functools
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, ClassVar

import torch

from fused import torch_compat
from fused.launch import autograd_node, cpu, cuda
from fused.launch.backend import Library
from fused.launch.errors import ArgumentError, KernelFallbackWarning, KernelUnavailableError
from fused.launch.extensions import build_against_torch, import_extension
from fused.launch.layout import Operand, Output, dense_strides
from fused.launch.plan import LaunchPlan

# c10::ScalarType, whose numbers are part of torch's file format.
_SCALAR_TYPES = {
    torch.uint8: 0,
    torch.int64: 4,
    torch.float16: 5,
    torch.float32: 6,
    torch.bool: 11,
    torch.bfloat16: 15,
}
# For each kind of device that queues its work: the address of its StreamGetter (shortcut/plan.h).
STREAM_GETTERS: dict[str, Callable[[], int | None]] = {"cuda": functools.cache(cuda.stream_getter)}


_recycling_limit = 512 << 20


@functools.cache
def extension() -> ModuleType | None:
    try:
        path = build_against_torch("the call shortcut", "shortcut/module.cpp")
        module = import_extension("shortcut", path)
        probe = torch.empty(0, device="cpu")
        address = torch_compat.implementation_address(probe)
        if module.attach(torch.nn.Parameter, probe, address, ctypes.addressof(cpu.SETTINGS)):
            module.recycle(_recycling_limit)
            return module
        problem = f"torch {torch.__version__} lays out its tensors in an unknown way"
    except (KernelUnavailableError, ImportError) as error:
        problem = str(error)
    message = f"fused ops run their kernels, but each call costs about 0.1 ms more: {problem}"
    warnings.warn(message, KernelFallbackWarning, stacklevel=2)
    return None


def recycled_bytes() -> int:
    """How much memory of freed CPU results is being kept for later ones.

    Example:
        >>> kept = fused.ops.recycled_bytes()
    """
    module = extension() if extension.cache_info().currsize else None
    return module.recycle(_recycling_limit) if module else 0


def limit_recycling(max_bytes: int) -> None:
    """Keep at most this much memory of freed CPU results, and free what is over now.

    Args:
        max_bytes: The limit. With 0, nothing is kept.

    Example:
        >>> fused.ops.limit_recycling(512 << 20)
    """
    global _recycling_limit
    if max_bytes < 0:
        raise ArgumentError(f"limit_recycling: max_bytes must be 0 or more, but is {max_bytes}")
    _recycling_limit = min(int(max_bytes), sys.maxsize)
    recycled_bytes()


@contextlib.contextmanager
def without_recycling() -> Iterator[None]:
    """For a while, outputs come from torch's own allocator."""
    before = _recycling_limit
    limit_recycling(0)
    try:
        yield
    finally:
        limit_recycling(before)


def recycling_allocator(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> Callable[[], torch.Tensor] | None:
    """Makes CPU tensors in the memory of freed ones, where that is possible."""
    module = extension() if dtype in _SCALAR_TYPES else None
    if module is None:
        return None
    return functools.partial(module.empty, _describe_output(shape, strides, dtype))


def _decline(args: tuple[Any, ...], out: Any = None, outermost: bool = True) -> None:
    return None


class Shortcut:
    """One op's table of plans.

    `call(args, out, outermost)` gives the result, True if the call needs gradients, or None.
    `record(args)` gives the result with its autograd node, or None.
    """

    call: Callable[[tuple[Any, ...], Any, bool], Any]
    record: Callable[[tuple[Any, ...]], Any]
    _all: ClassVar[weakref.WeakSet["Shortcut"]] = weakref.WeakSet()

    def __init__(self, name: str, follows_autocast: bool) -> None:
        self._settings = (name, follows_autocast)
        self._forget()
        self._all.add(self)

    def _forget(self) -> None:
        self.call = self.record = _decline
        self._remember: Callable[..., None] | None = None
        self._remember_gradient: Callable[..., None] | None = None

    @classmethod
    def forget_all(cls) -> None:
        for shortcut in cls._all:
            shortcut._forget()

    def remember(self, args: tuple[Any, ...], out: Any, words: list[int] | None) -> None:
        """Replay `words` for calls like this one. Without words, only note that it has kernels."""
        if self._remember is None and (module := extension()):
            self.call, self._remember = module.table(*self._settings)
        if self._remember is not None:
            self._remember(args, out, words)

    @property
    def table(self) -> object:
        """What the autograd node finds this op's plans in, once it has any."""
        return getattr(self.call, "__self__", None)

    def can_record(self) -> bool:
        if self._remember_gradient is None and (module := autograd_node.extension(extension())):
            self.record, self._remember_gradient = module.table()
        return self._remember_gradient is not None

    def remember_gradient(self, args: tuple[Any, ...], *gradient: object) -> None:
        """Have `record` serve calls like this one: see `remember` in csrc/autograd/module.cpp."""
        if self._remember_gradient is not None and self.table is not None:
            self._remember_gradient(self.table, args, *gradient)


@functools.cache
def _sample_on(device: torch.device) -> torch.Tensor:
    """A tensor of no bytes, from which the shortcut learns the device and its allocator."""
    return torch.empty(0, device=device)


def describe(
    plan: LaunchPlan,
    library: Library,
    outputs: Sequence[Output | None],
    slots: Sequence[torch.Tensor],
) -> list[int] | None:
    """A plan as read_plan in shortcut/plan.h takes it, or None if it cannot be replayed."""

    def is_plain_copy(copy: Operand) -> bool:
        return copy.shape == slots[copy.slot].shape and copy.strides == dense_strides(copy.shape)

    address = ctypes.cast(library.run, ctypes.c_void_p).value or 0
    words = [address, library.workspace_bytes(plan), plan.bypass_cache, *_counted(plan.words)]
    device = slots[0].device
    if device.type not in STREAM_GETTERS:
        words.append(0)
    elif extension() and (getter := STREAM_GETTERS[device.type]()):
        words += [getter, torch_compat.implementation_address(_sample_on(device))]
    else:
        return None
    words.append(len(plan.pointers))
    for pointer in plan.pointers:
        operand = pointer.operand
        if operand.copied and not is_plain_copy(operand):
            return None
        words += [pointer.field, operand.slot, operand.span, operand.copied, pointer.may_be_output]
    words.append(len(outputs))
    for output in outputs:
        if output is None:
            words += [False, 0, 0, 0]
        else:
            words += _describe_output(output.shape, output.strides, output.dtype)
    return words


def _counted(items: Sequence[int]) -> list[int]:
    return [len(items), *items]


def _describe_output(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> list[int]:
    return [True, *_counted(shape), *_counted(strides), _SCALAR_TYPES[dtype]]
