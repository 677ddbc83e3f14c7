"""Which backend serves a device, and the switches that change how calls are served."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from fused import torch_compat
from fused.launch import cpu, cuda
from fused.launch.backend import Backend
from fused.launch.errors import ArgumentError
from fused.launch.shortcut import Shortcut

_FACTORIES: dict[str, Callable[[], Backend]] = {"cpu": cpu.CpuBackend, "cuda": cuda.CudaBackend}
_backends: dict[str, Backend] = {}
_REQUIRED = "fused.require_kernels"
_required: ContextVar[bool] = ContextVar(_REQUIRED, default=False)


def backend_for(device: torch.device) -> Backend | None:
    if device.type in _FACTORIES and device.type not in _backends:
        _backends.setdefault(device.type, _FACTORIES[device.type]())
    return _backends.get(device.type)


@contextmanager
def using_backend(backend: Backend, device_type: str = "cpu") -> Iterator[None]:
    """Serve a device's tensors with another backend. For tests."""
    before = _backends.copy()
    _backends[device_type] = backend
    Shortcut.forget_all()
    try:
        yield
    finally:
        _backends.clear()
        _backends.update(before)
        Shortcut.forget_all()


def instruction_set() -> str:
    """The instruction set of the CPU kernels: avx512-bf16, avx512, avx2, neon or scalar.

    torch's `ATEN_CPU_CAPABILITY` limits it.

    Example:
        >>> name = fused.ops.instruction_set()
    """
    backend = backend_for(torch.device("cpu"))
    assert backend is not None
    return backend.name


@contextmanager
def require_kernels() -> Iterator[None]:
    """A block in which a call that would run in plain torch raises `KernelUnavailableError`.

    Example:
        >>> with fused.ops.require_kernels():
        ...     y = fused.ops.softmax(torch.randn(4, 8))
    """
    token = _required.set(True)
    try:
        with torch_compat.thread_flag(_REQUIRED):
            yield
    finally:
        _required.reset(token)


def kernels_required() -> bool:
    return _required.get() or torch_compat.has_thread_flag(_REQUIRED)


@contextmanager
def parallel_threshold(elements: int) -> Iterator[None]:
    """In this block, CPU kernels use several threads from this size on, in place of their own.

    Args:
        elements: The size of the smallest input that is split among threads.

    Example:
        >>> with fused.ops.parallel_threshold(0):
        ...     y = fused.ops.softmax(torch.randn(4, 8))
    """
    if elements < 0:
        raise ArgumentError(f"parallel_threshold: elements must be 0 or more, but is {elements}")
    before = cpu.SETTINGS.parallel_threshold
    cpu.SETTINGS.parallel_threshold = min(elements, 2**62)
    try:
        yield
    finally:
        cpu.SETTINGS.parallel_threshold = before
