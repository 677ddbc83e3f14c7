"""Fused PyTorch kernels, and the benchmarks that prove them.

Public names resolve on first use, so importing this package does not import torch.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_SUBPACKAGES = ("graph", "measure", "ops", "perf", "runtime")
# Public name -> the module that defines it.
_EXPORTS: dict[str, str] = {
    "UsageError": "fused.errors",
    "bench": "fused.benchmarks.runner",
    "explain": "fused.graph",
    "export_onnx": "fused.graph",
    "fuse": "fused.graph",
    "compare": "fused.measure.revisions",
    "optimize": "fused.runtime.optimized",
    "race": "fused.measure.racing",
}


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _EXPORTS:
        return getattr(importlib.import_module(_EXPORTS[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext fused` adds the `%%race` cell magic."""
    importlib.import_module("fused.measure.magic").register(shell)


def __dir__() -> list[str]:
    return sorted([*_SUBPACKAGES, *_EXPORTS, "__version__"])
