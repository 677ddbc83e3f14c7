"""Fused PyTorch kernels, and the benchmarks that prove them.

The examples in the docstrings take `import torch` and `import fused` for granted. Public names
resolve on first use, so importing this package does not import torch, and `fused.perf` and
`fused.measure` never do.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fused import graph as graph
    from fused import measure as measure
    from fused import ops as ops
    from fused import perf as perf
    from fused import runtime as runtime
    from fused.graph import export_onnx as export_onnx
    from fused.graph import fuse as fuse
    from fused.graph.following.kernel_function import kernel as kernel
    from fused.harness.profiling.callables import profile as profile
    from fused.harness.profiling.explanation import explain as explain
    from fused.harness.racing.race import define_race as define_race
    from fused.harness.racing.race import race as race
    from fused.harness.recording.record import record_calls as record_calls
    from fused.harness.runner import bench as bench
    from fused.measure.machines.spreading import compare as compare
    from fused.measure.timing.memory import memory_use as memory_use
    from fused.runtime import deoptimize_ as deoptimize_
    from fused.runtime import optimize as optimize
    from fused.runtime import optimize_ as optimize_

__version__ = "0.1.0"

_SUBPACKAGES = ("graph", "measure", "ops", "perf", "runtime")
# Public name -> the module that defines it.
_EXPORTS: dict[str, str] = {
    "FusedError": "fused.errors",
    "IncompleteError": "fused.errors",
    "UsageError": "fused.errors",
    "bench": "fused.harness.runner",
    "explain": "fused.harness.profiling.explanation",
    "export_onnx": "fused.graph",
    "fuse": "fused.graph",
    "kernel": "fused.graph.following.kernel_function",
    "FormulaError": "fused.formula.errors",
    "compare": "fused.measure.machines.spreading",
    "memory_use": "fused.measure.timing.memory",
    "optimize": "fused.runtime.optimized",
    "optimize_": "fused.runtime",
    "deoptimize_": "fused.runtime",
    "profile": "fused.harness.profiling.callables",
    "race": "fused.harness.racing.race",
    "record_calls": "fused.harness.recording.record",
    "define_race": "fused.harness.racing.race",
}
__all__ = [*_SUBPACKAGES, *_EXPORTS]


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _EXPORTS:
        return getattr(importlib.import_module(_EXPORTS[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext fused` adds the `%%race` cell magic."""
    importlib.import_module("fused.harness.racing.magic").register(shell)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
