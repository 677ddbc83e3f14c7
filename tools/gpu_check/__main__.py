"""Tests and benchmarks the CUDA kernels on a GPU host, and writes one result file as it goes.

It runs from a checkout, offline. It needs torch, nvcc, pytest, hypothesis, scipy and rich.

Example: python -m tools.gpu_check --out gpu.json
"""

import argparse
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path

from fused.benchmarks.gpu import current_gpu
from fused.errors import ExitStatus, FusedError, UsageError
from fused.files import write_text
from fused.launch import autograd_node, shortcut
from fused.launch.cuda import CudaBackend, matching_nvcc
from fused.launch.kernel import ELEMENT_TYPES
from fused.perf.comparison.comparison import print_comparison
from tools.cuda_resources import all_kernels
from tools.gpu_check.stages import ROOT, Stage, run_stages

_CONTRACT, _SMOKE = "tests/ops/test_contract.py", "test_each_layout"
_GPU_ONLY = ("tests/cuda/test_on_gpu.py", "tests/runtime/test_backends.py::test_on_cuda")
_RESERVE_SECONDS = 15  # For starting up and for the last save.


def stages_for(device: str) -> list[Stage]:
    """Most telling first, since whatever the time does not allow is left out."""

    def cases(pattern: str, share: float) -> Stage:
        return Stage(f"fused bench {pattern}", "run_cases", (pattern, device, "--peers"), share)

    others = (_CONTRACT, "tests/cuda", "-k", f"cuda-gpu and not {_SMOKE}")
    return [
        Stage("each kernel", "run_tests", (_CONTRACT, "-k", f"cuda-gpu and {_SMOKE}"), 3),
        Stage("streams and graphs", "run_tests", _GPU_ONLY, 3),
        Stage("generated kernels", "run_tests", ("tests/formula", "-k", "cuda-gpu"), 3),
        cases("paddle", 4),
        cases("floor", 2),
        Stage("the other tests", "run_tests", others, 3),
        cases("sweep 8192x1024", 2),
        cases("sweep 128x768 forward", 1),
    ]


def build_everything() -> None:
    """On all cores at once. A kernel that does not build is reported by its tests."""
    matching_nvcc()
    backend = CudaBackend()
    autograd_node.start_build()
    with ThreadPoolExecutor(os.cpu_count()) as compilers:
        compilers.submit(shortcut.extension)
        for dtype in ELEMENT_TYPES:
            for kernel in all_kernels(dtype):
                compilers.submit(backend.build, kernel)


def check(out: Path, seconds: float) -> ExitStatus:
    deadline = time.monotonic() + seconds - _RESERVE_SECONDS
    device = current_gpu()
    if missing := [name for name in ("pytest", "hypothesis") if find_spec(name) is None]:
        raise UsageError(f"the tests need {' and '.join(missing)}; install with pip")
    out.parent.mkdir(parents=True, exist_ok=True)
    if out.is_dir() or not os.access(out.parent, os.W_OK):
        raise UsageError(f"cannot write {out}; give --out another file")
    build_everything()
    with tempfile.TemporaryDirectory() as folder:
        stages = stages_for(str(device))
        result = run_stages(stages, Path(folder), deadline, lambda c: write_text(out, c.to_json()))
    print_comparison(result)
    print(f"saved {out}", file=sys.stderr)
    return result.exit_status


def main() -> ExitStatus:
    default = ROOT / "results" / "bench" / f"{datetime.now(UTC):%Y%m%d-%H%M%S}-cuda.json"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=default, help="default: in results/bench")
    parser.add_argument("--minutes", type=float, default=8, help="the most to take; default: 8")
    options = parser.parse_args()
    if not 2 <= options.minutes <= 1440:
        parser.error(f"--minutes must be from 2 to 1440, not {options.minutes}")
    try:
        return check(options.out, 60 * options.minutes)
    except (FusedError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return ExitStatus.USAGE


if __name__ == "__main__":
    sys.exit(main())
