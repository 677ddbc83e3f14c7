"""The CUDA backend: builds for the GPUs at hand, and launches on torch's current stream."""

import ctypes
import functools
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from fused.launch.backend import Backend, Context
from fused.launch.errors import KernelUnavailableError
from fused.launch.kernel import Kernel
from fused.launch.nvcc import Gpus, Nvcc, find_nvcc


def visible_gpus() -> Gpus:
    """One library serves them all, so a tensor may be on any."""
    if torch.version.cuda is None:
        raise KernelUnavailableError(
            f"torch {torch.__version__} was built without CUDA; install a CUDA build of torch"
        )
    if not torch.cuda.is_available():
        raise KernelUnavailableError(
            "torch sees no NVIDIA GPU; check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
        )
    devices = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    return Gpus(
        tuple(sorted({10 * device.major + device.minor for device in devices})),
        max(device.multi_processor_count for device in devices),
    )


def matching_nvcc() -> Nvcc:
    """A driver that runs this torch also runs what any nvcc of the same major release builds."""
    return find_nvcc(int(torch.version.cuda.partition(".")[0]) if torch.version.cuda else None)


@functools.cache
def _current_stream() -> Any:
    # From torch's stable C interface; a library's symbols include those of its dependencies.
    return getattr(ctypes.CDLL(torch._C.__file__), "aoti_torch_get_current_cuda_stream", None)


def stream_getter() -> int | None:
    """The address of the C function that gives a device's current stream, for the shortcut."""
    return ctypes.cast(_current_stream(), ctypes.c_void_p).value


class CudaBackend(Backend):
    name = "cuda"
    replayable = True

    @functools.cached_property
    def _toolchain(self) -> tuple[Gpus, Nvcc]:
        return visible_gpus(), matching_nvcc()

    def build(self, kernel: Kernel) -> Path:
        gpus, nvcc = self._toolchain
        return nvcc.build(kernel, gpus)

    def context(self, device: torch.device) -> Context:
        stream, getter = ctypes.c_void_p(), _current_stream()
        # torch.cuda.current_stream makes a Python object, which costs as much as a launch.
        if getter is None or device.index is None or getter(device.index, ctypes.byref(stream)):
            return Context(stream=torch.cuda.current_stream(device).cuda_stream)
        return Context(stream=stream)

    def guard(self, device: torch.device) -> AbstractContextManager[object]:
        return torch.cuda.device(device)
