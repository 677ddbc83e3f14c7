"""Tests and benchmarks the CUDA kernels on a GPU host, and writes one result file.

It runs from a checkout, offline. It needs torch, nvcc, pytest, hypothesis, scipy and rich.

Example: python -m tools.gpu_check --out gpu.json
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import torch

from fused.benchmarks.case import Case, UnavailableError
from fused.benchmarks.catalogue import select
from fused.benchmarks.gpu import current_gpu
from fused.benchmarks.process import measuring_with
from fused.errors import ExitStatus, FusedError, UsageError
from fused.files import write_text
from fused.harness.runner import run_cases
from fused.launch import shortcut
from fused.launch.cuda import CudaBackend
from fused.launch.kernel import ELEMENT_TYPES
from fused.perf.comparison.comparison import Comparison, print_comparison
from fused.perf.comparison.model import Row, Verdict
from tools.cuda_resources import all_kernels

ROOT = Path(__file__).parents[1]
TESTS = ("tests/ops/test_contract.py", "tests/cuda", "-k", "cuda-gpu or test_on_gpu")
# Most telling first, since whatever the time does not allow is left out.
PATTERNS = ("paddle", "floor", "sweep 8192x1024", "sweep 128x768 forward")
_SECONDS_A_CASE = 0.1
# Kept back for the case in progress, which may be compiling a peer.
_RESERVE_SECONDS = 45


@dataclass(frozen=True)
class Tested:
    summary: str
    failures: tuple[Row, ...]


def build_everything() -> None:
    """On all cores at once, instead of one kernel at a time when each is first called."""
    backend = CudaBackend()
    kernels = [kernel for dtype in ELEMENT_TYPES for kernel in all_kernels(dtype)]
    with ThreadPoolExecutor(os.cpu_count()) as compilers:
        compilers.submit(shortcut.extension)
        list(compilers.map(backend.prepare, kernels))


def run_tests(arguments: tuple[str, ...], seconds: float) -> Tested:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        options = ("-q", "-rf", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={report}")
        process = subprocess.Popen([sys.executable, "-m", "pytest", *arguments, *options], cwd=ROOT)
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # An interrupted pytest still writes its report.
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
        finally:
            process.kill()
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    named = [case for case in cases if case.get("name")]
    failures = [
        Row(case.attrib["name"], Verdict.FAILED, note="test failed", traceback=problem.text or "")
        for case in named
        for problem in (*case.findall("failure"), *case.findall("error"))
    ]
    skipped = sum(case.find("skipped") is not None for case in named)
    passed = sum(len(case) == 0 for case in named)
    summary = f"Tests: {passed} passed, {len(failures)} failed, {skipped} skipped."
    if process.wait() not in (0, 1) or not (passed or failures):
        failures.append(Row("tests", Verdict.FAILED, note="pytest did not finish, or ran nothing"))
    return Tested(summary, tuple(failures))


def run_benchmarks(cases: list[Case], device: torch.device, deadline: float) -> Comparison:
    def progress(name: str, fraction: float) -> None:
        if time.monotonic() > deadline:
            raise KeyboardInterrupt  # The runner keeps what it has, and says what it left out.
        print(f"{fraction:4.0%} {name}", file=sys.stderr)

    with measuring_with(threads=1):
        measured: Comparison = run_cases(
            cases, device, peers=True, seconds=_SECONDS_A_CASE, progress=progress
        )
    return measured


def check(out: Path, seconds: float) -> ExitStatus:
    deadline = time.monotonic() + seconds - _RESERVE_SECONDS
    device = current_gpu()
    if missing := [name for name in ("pytest", "hypothesis") if find_spec(name) is None]:
        raise UsageError(f"the tests need {' and '.join(missing)}; install with pip")
    out.parent.mkdir(parents=True, exist_ok=True)
    if out.is_dir() or not os.access(out.parent, os.W_OK):
        raise UsageError(f"cannot write {out}; give --out another file")
    build_everything()
    tested = run_tests(TESTS, (deadline - time.monotonic()) / 2)
    cases = {case.name: case for pattern in PATTERNS for case in select(pattern)}
    measured = run_benchmarks(list(cases.values()), device, deadline)
    result = replace(
        measured, rows=measured.rows + tested.failures, notes=(tested.summary, *measured.notes)
    )
    write_text(out, result.to_json())
    print_comparison(result)
    print(f"saved {out}", file=sys.stderr)
    return result.exit_status


def main() -> ExitStatus:
    default = ROOT / "results" / "bench" / f"{datetime.now(UTC):%Y%m%d-%H%M%S}-cuda.json"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=default, help="default: in results/bench")
    parser.add_argument("--minutes", type=float, default=10, help="the most to take; default: 10")
    options = parser.parse_args()
    if not 2 <= options.minutes <= 1440:
        parser.error(f"--minutes must be from 2 to 1440, not {options.minutes}")
    if find_spec("platformdirs") is None:
        os.environ.setdefault("FUSED_CACHE_DIR", str(Path.home() / ".cache" / "fused-bench"))
    try:
        return check(options.out, 60 * options.minutes)
    except (FusedError, UnavailableError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return ExitStatus.USAGE


if __name__ == "__main__":
    sys.exit(main())
