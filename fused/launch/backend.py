"""What it takes to run kernels on one kind of device."""

import ctypes
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch

from fused.launch.errors import KernelFallbackWarning, KernelUnavailableError
from fused.launch.kernel import Kernel
from fused.launch.plan import LaunchPlan

_NO_GUARD = nullcontext()


class Context(ctypes.Structure):
    """Mirrors Context in csrc/abi.h."""

    _fields_ = (
        ("parallel_for", ctypes.c_void_p),
        ("threads", ctypes.c_int64),
        ("parallel_threshold", ctypes.c_int64),
        ("bypass_cache", ctypes.c_int64),
        ("workspace", ctypes.c_void_p),
        ("stream", ctypes.c_void_p),
    )


class Library:
    """A loaded kernel."""

    def __init__(self, path: Path) -> None:
        try:
            self._symbols = ctypes.CDLL(str(path))
            self.run = self._symbols.fused_run
        except (OSError, AttributeError) as error:
            raise KernelUnavailableError(
                f"cannot load a kernel: {error}; delete {path} to have it built again"
            ) from error
        self.run.restype = ctypes.c_char_p

    def workspace_bytes(self, plan: LaunchPlan) -> int:
        measure = getattr(self._symbols, "fused_workspace", None)
        if measure is None or not plan.kernel.may_use_workspace(plan.words):
            return 0
        measure.restype = ctypes.c_int64
        return int(measure(plan.struct()))


class Backend(ABC):
    """Builds kernels on first use, and launches them."""

    name: str
    # Whether the shortcut and the native loop may make its launches.
    replayable = False

    def __init__(self) -> None:
        self._libraries: dict[Kernel, Library] = {}
        self._failures: dict[Kernel, str] = {}

    @abstractmethod
    def build(self, kernel: Kernel) -> Path:
        """The kernel's library, or KernelUnavailableError."""

    @abstractmethod
    def context(self, device: torch.device) -> Context: ...

    def guard(self, device: torch.device) -> AbstractContextManager[object]:
        """Within which launches go to this device."""
        return _NO_GUARD

    def prepare(self, kernel: Kernel) -> None:
        """Make the kernel ready to launch, or raise KernelUnavailableError."""
        self.library(kernel)

    def library(self, kernel: Kernel) -> Library:
        if kernel in self._failures:
            raise KernelUnavailableError(self._failures[kernel])
        if kernel not in self._libraries:
            try:
                self._libraries[kernel] = Library(self.build(kernel))
            except KernelUnavailableError as error:
                self._failures[kernel] = str(error)
                raise
        return self._libraries[kernel]

    _warned = False

    def warn_once(self, error: KernelUnavailableError) -> None:
        if not self._warned:
            self._warned = True
            message = f"fused ops are using their slower references: {error}"
            warnings.warn(message, KernelFallbackWarning, stacklevel=2)

    def run(
        self, plan: LaunchPlan, tensors: Sequence[torch.Tensor], error: Callable[[str], Exception]
    ) -> None:
        """Launch a plan, and raise `error(complaint)` if the kernel refuses its data."""
        if complaint := self.launch(plan, tensors):
            raise error(complaint)

    def launch(self, plan: LaunchPlan, tensors: Sequence[torch.Tensor]) -> str | None:
        """For `run` alone. Takes a tensor for each pointer, and returns the kernel's complaint."""
        library, device = self.library(plan.kernel), tensors[0].device
        context = self.context(device)
        context.bypass_cache = plan.bypass_cache
        if size := library.workspace_bytes(plan):
            # It is freed at once, which is safe on a GPU: torch reuses it only on this stream.
            workspace = torch.empty(size, dtype=torch.uint8, device=device)
            context.workspace = workspace.data_ptr()
        with self.guard(device):
            complaint = library.run(plan.struct(tensors), ctypes.byref(context))
        return complaint.decode() if complaint else None
