"""Builds csrc/autograd/. Without it, an autograd Function in Python runs the same kernels."""

import ctypes
import functools
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import ModuleType

import torch

from fused.launch.errors import KernelFallbackWarning, KernelUnavailableError
from fused.launch.extensions import TORCH_ROOT, build_against_torch, import_extension

# Parsing torch's headers is most of the build, and little of this code is hot.
_FLAGS = ("-O1", "-DAT_PER_OPERATOR_HEADERS", "-fvisibility=hidden")


@functools.cache
def start_build() -> Future[Path] | None:
    """Beside the first kernel's and the shortcut's. None if torch's nodes are of an older kind."""
    if not (TORCH_ROOT / "include/torch/csrc/autograd/node.h").exists():
        return None
    builder = ThreadPoolExecutor(1)
    built = builder.submit(build_against_torch, "the autograd node", "autograd/module.cpp", *_FLAGS)
    builder.shutdown(wait=False)
    return built


@functools.cache
def extension(shortcut: ModuleType | None) -> ModuleType | None:
    if shortcut is None or (built := start_build()) is None:
        return None
    try:
        module = import_extension("autograd", built.result())
        replay = shortcut.replay_address()
        if module.attach(torch.Tensor, torch.nn.Parameter, replay, _compiled_autograd):
            return module
        problem = f"torch {torch.__version__} passes on Python's errors in an unknown way"
    except (KernelUnavailableError, ImportError) as error:
        problem = str(error)
    message = f"fused ops run their kernels, but each gradient costs about 20 µs more: {problem}"
    warnings.warn(message, KernelFallbackWarning, stacklevel=2)
    return None


@functools.cache
def _compiled_autograd() -> int:
    path = build_against_torch("the node for compiled autograd", "autograd/compiled.cpp", *_FLAGS)
    functions = ctypes.CDLL(str(path)).fused_compiled_autograd
    functions.restype = ctypes.c_void_p
    return int(functions())
