"""What `fused doctor` finds out. It is here because it looks at both halves of the project."""

import os
import platform
import subprocess
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from pathlib import Path

import torch

from fused import ops, torch_compat
from fused.dispatching.op import BackwardOp, Op
from fused.files import cache_dir
from fused.formula.op import GeneratedOp
from fused.launch import cuda, shortcut
from fused.launch.build import find_cxx
from fused.machine import describe_gpus, describe_machine
from fused.measure.timing.timer import time_in_turns
from fused.ops.registry import OPS
from fused.perf.comparison.model import DEFAULT_MIN_EFFECT
from fused.perf.comparison.paired import paired_ratio, stretches, summarise
from fused.text.units import format_value

_NOISE_SECONDS = 1.0
_NOISY_SPREAD = 0.05
_GOVERNOR = Path("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor")
_SUFFIXES = {"cpu": ".cpp", "cuda": ".cu"}


class Severity(StrEnum):
    OK = "ok"
    NOTE = "note"  # worth knowing, but nothing is broken
    PROBLEM = "problem"


@dataclass(frozen=True)
class Diagnostic:
    topic: str
    detail: str
    severity: Severity = Severity.OK
    fix: str = ""

    @classmethod
    def of_error(
        cls, topic: str, error: object, severity: Severity = Severity.PROBLEM
    ) -> "Diagnostic":
        """Errors read 'cause; fix', and may go on with a compiler's output."""
        headline, _, output = str(error).partition("\n")
        cause, _, fix = headline.partition("; ")
        return cls(topic, f"{cause}\n{output}".strip(), severity, fix)


def diagnose() -> Iterator[Diagnostic]:
    machine = describe_machine()
    yield Diagnostic("Machine", f"{machine.cpu}, {machine.cores} cores, {machine.os}")
    yield Diagnostic("Versions", f"Python {platform.python_version()}, torch {torch.__version__}")
    yield from _private_names()
    yield _instruction_set()
    yield (compiler := _cxx())
    yield (gpu := _gpu())
    has_gpu = gpu.severity is Severity.OK
    yield (nvcc := _nvcc(has_gpu))
    works = {"cpu": False} | ({"cuda": False} if has_gpu else {})
    for device, tool in (("cpu", compiler), ("cuda", nvcc)):
        if device in works and tool.severity is Severity.OK:
            yield (trial := _trial(device))
            works[device] = trial.severity is Severity.OK
    if any(works.values()):
        yield _shortcut()
    yield from _backends(works)
    yield _cache()
    yield _noise()


def _private_names() -> Iterator[Diagnostic]:
    try:
        torch_compat.check_names()
    except torch_compat.MissingNameError as error:
        yield Diagnostic.of_error("Torch", error)


def _instruction_set() -> Diagnostic:
    name, limit = ops.instruction_set(), os.environ.get("ATEN_CPU_CAPABILITY")
    if limit:
        detail = f"{name}, as ATEN_CPU_CAPABILITY={limit} allows"
        return Diagnostic(
            "Instruction set", detail, Severity.NOTE, "unset it to use the best there is"
        )
    return Diagnostic("Instruction set", name)


def _cxx() -> Diagnostic:
    try:
        command = find_cxx().command
        banner = subprocess.check_output(
            [*command, "--version"], text=True, errors="replace", timeout=30
        )
    except ops.KernelUnavailableError as error:
        return Diagnostic.of_error("C++ compiler", error)
    except (OSError, subprocess.SubprocessError):
        fix = "set CXX to a compiler that works"
        return Diagnostic("C++ compiler", f"{command[0]} does not run", Severity.PROBLEM, fix)
    first_line = banner.partition("\n")[0]
    return Diagnostic("C++ compiler", f"{first_line} at {command[0]}")


def _gpu() -> Diagnostic:
    installed = describe_gpus()
    try:
        gpus = cuda.visible_gpus()
    except ops.KernelUnavailableError as error:
        if installed is None:
            return Diagnostic("GPU", "none", Severity.NOTE)
        return Diagnostic.of_error("GPU", f"there is {installed}, but {error}")
    name = installed or torch.cuda.get_device_name()
    return Diagnostic("GPU", f"{name}, {gpus}, {gpus.multiprocessors} multiprocessors")


def _nvcc(needed: bool) -> Diagnostic:
    try:
        nvcc = cuda.matching_nvcc()
    except ops.KernelUnavailableError as error:
        if needed:
            return Diagnostic.of_error("CUDA compiler", error)
        return Diagnostic("CUDA compiler", "none, and none is needed without a GPU", Severity.NOTE)
    return Diagnostic("CUDA compiler", str(nvcc))


def _trial(device: str) -> Diagnostic:
    topic = f"{device.upper()} kernels"
    x = torch.linspace(-4, 4, 4 * 520, device=device).view(4, 520)
    try:
        with ops.require_kernels(), warnings.catch_warnings(action="ignore"):
            right = torch.allclose(ops.softmax(x), x.softmax(-1))
    except RuntimeError as error:
        return Diagnostic.of_error(topic, error)
    if not right:
        fix = f"delete {cache_dir() / 'kernels'}, and if that does not help, report a bug"
        return Diagnostic(topic, "a trial kernel gave wrong results", Severity.PROBLEM, fix)
    return Diagnostic(topic, "a trial kernel builds, runs and is right")


def _shortcut() -> Diagnostic:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        # Past its cache, which would keep the reason to itself.
        if shortcut.extension.__wrapped__():
            return Diagnostic("Call shortcut", "loaded, so repeated calls skip Python's launcher")
    return Diagnostic.of_error("Call shortcut", caught[-1].message)


def _backends(works: Mapping[str, bool]) -> Iterator[Diagnostic]:
    """Ops that are served alike share a line."""
    for device, has_kernels in works.items():
        kernels = f"{ops.instruction_set() if device == 'cpu' else 'CUDA'} kernels"
        groups: dict[str, list[str]] = defaultdict(list)
        for name, op in OPS.items():
            if not isinstance(op, BackwardOp) and name in ops.__all__:
                served = has_kernels and (not isinstance(op, Op) or _has_source(op, device))
                groups[kernels if served else "the slower reference"].append(name)
        for backend, names in groups.items():
            severity = Severity.OK if backend == kernels else Severity.NOTE
            yield Diagnostic(f"Ops on {device.upper()}", f"{backend}: {', '.join(names)}", severity)


def _has_source(op: Op, device: str) -> bool:
    if isinstance(op, GeneratedOp):
        return True
    sample = torch.empty(1, 1, 1, 1, device="meta")
    arguments = op.overload._schema.arguments
    kernel = op.kernel(*(sample if str(a.type) == "Tensor" else a.default_value for a in arguments))
    return kernel is not None and kernel.source(_SUFFIXES[device]).exists()


def _cache() -> Diagnostic:
    folder = cache_dir()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        sizes = [library.stat().st_size for library in folder.glob("kernels/*.so")]
    except OSError as error:
        fix = "set FUSED_CACHE_DIR to a folder that you can write"
        return Diagnostic(
            "Cache", f"cannot write to {folder}: {error.strerror}", Severity.PROBLEM, fix
        )
    held = f"{len(sizes)} built kernels, {format_value(sum(sizes), 'bytes')}"
    return Diagnostic("Cache", f"{folder} ({held}; safe to delete)")


def _noise() -> Diagnostic:
    work = partial(sum, range(20_000))
    return judge_noise(*time_in_turns({"a": work, "b": work}, seconds=_NOISE_SECONDS).values())


def judge_noise(first: Sequence[float], second: Sequence[float]) -> Diagnostic:
    """From the times of the same work, taken in turns with itself."""
    spread = summarise([*first, *second]).spread or 0
    ratio = paired_ratio(stretches(first), stretches(second))
    error = max(abs((bound or 0) - 1) for bound in (ratio.low, ratio.high))
    detail = f"times vary by ±{spread:.1%}; timed in turns, equal code agrees within {error:.1%}"
    if spread <= _NOISY_SPREAD and error <= DEFAULT_MIN_EFFECT:
        return Diagnostic("Timing noise", detail)
    fix = "stop other work, or allow longer (`fused compare --budget`, `fused bench --time`)"
    with suppress(OSError):
        if _GOVERNOR.read_text().strip() != "performance":
            fix += "; run `cpupower frequency-set -g performance`"
    return Diagnostic("Timing noise", detail, Severity.NOTE, fix)
