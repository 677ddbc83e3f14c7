"""Prints the matrix products' speed on the models' large shapes, as a share of the peak.

The peak is one core's, on registers alone, times the threads. It is timed in turns with each shape.
Example: python -m tools.product_peak --threads 2
"""

import argparse
import ctypes
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from fused.launch import cpu
from fused.launch.build import build, find_cxx
from fused.launch.kernel_op import KernelOp
from fused.runtime.kernels.activations import NO_ACTIVATION
from fused.runtime.kernels.linear import LINEAR
from fused.runtime.kernels.narrow_linear import NARROW_LINEAR, WordPacking, byte_type
from fused.runtime.kernels.rounding import ROUND, Balance
from fused.runtime.kernels.weight_formats import PANEL_WIDTHS, Packing

# Rows, depth and columns, from MiniLM, BERT, ViT and SmolLM2.
_SHAPES = (
    *((128, 384, 1536), (1024, 1536, 384), (128, 768, 2304), (1024, 768, 3072)),
    *((1024, 3072, 768), (197, 3072, 768), (512, 576, 3072), (512, 1536, 576)),
)
_PEAK_STEPS, _TURNS = 1 << 20, 15


def _products(backend: cpu.CpuBackend, shape: tuple[int, ...]) -> dict[str, Callable[[], object]]:
    (rows, depth, columns), width = shape, PANEL_WIDTHS[backend.name]
    x, weight, out = (
        torch.randn(rows, depth),
        torch.randn(columns, depth),
        torch.ones(rows, columns),
    )
    balance = Balance(depth)(weight)
    wide = x, Packing(columns, depth, width)(weight), None, columns
    packed = WordPacking(columns, depth, width, byte_type(backend.name))(balance, weight)
    narrow = ROUND(x, None, balance), packed, None, columns, depth
    return {"float32": _replay(LINEAR, wide, out), "int8": _replay(NARROW_LINEAR, narrow, out)}


def _replay(op: KernelOp, args: tuple[object, ...], out: torch.Tensor) -> Callable[[], object]:
    """Planned once, as a model's launches are."""
    op(*args, NO_ACTIVATION, out=out)
    call = partial(op.shortcut.call, (*args, NO_ACTIVATION), out, False)
    assert call() is out
    return call


def _rates(
    product: Callable[[], object], work: int, peak: Callable[[], int]
) -> tuple[float, float]:
    """Of the product and of the peak, in multiplications a second."""
    started = time.perf_counter()
    made = peak()
    peak_rate = made / (time.perf_counter() - started)
    product()  # Wakes the other threads.
    started = time.perf_counter()
    product()
    return work / (time.perf_counter() - started), peak_rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    torch.set_num_threads(threads := parser.parse_args().threads)
    backend = cpu.CpuBackend()
    flags = [*cpu.FLAGS, *cpu.SHARED_LIBRARY, *cpu.INSTRUCTION_SETS[backend.name]]
    source = Path(__file__).with_suffix(".cpp")
    peaks = ctypes.CDLL(str(build("the peaks", source, find_cxx(), flags + backend.dot_flags)))
    print(
        "| Rows x depth x columns | float32, billions a second | Of the peak | int8 | Of the peak |"
    )
    print("|---|--:|--:|--:|--:|")
    for shape in _SHAPES:
        cells = ["x".join(map(str, shape))]
        for name, product in _products(backend, shape).items():
            peak = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)((name, peaks))
            work, spin = torch.Size(shape).numel(), partial(peak, _PEAK_STEPS)
            turns = [_rates(product, work, spin) for _ in range(_TURNS)]
            share = statistics.median(rate / most for rate, most in turns) / threads
            cells += [f"{statistics.median(rate for rate, _ in turns) / 1e9:.1f}", f"{share:.0%}"]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
