"""Everywhere that kernels can run on this machine. The contract test visits each."""

import functools
import shutil
from collections.abc import Callable
from dataclasses import dataclass

import torch

from fused.launch import cpu, cuda
from fused.launch.build import Compiler, find_cxx
from tests.cuda.host import backend as host
from tests.marks import exhaustive_unless
from tests.ops.remote import RemoteBackend

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Target:
    name: str
    create: Callable
    dtypes: tuple = DTYPES
    device: str = "cpu"
    missing: str = ""  # why it cannot run here
    # Where kernels run slowly, the largest inputs are left to the other targets.
    max_elements: int = 1 << 20

    @functools.cached_property
    def backend(self):
        return self.create()


def _native():
    usable = cpu.usable_instruction_sets()
    for name in usable:
        # The two AVX-512 builds differ only in how they round to bfloat16.
        twin = name == "avx512" and "avx512-bf16" in usable
        dtypes = (torch.bfloat16,) if twin else DTYPES
        yield Target(name, functools.partial(cpu.CpuBackend, name), dtypes)


def _emulated_neon():
    if "neon" in cpu.usable_instruction_sets():
        return
    compiler, qemu = shutil.which("aarch64-linux-gnu-g++"), shutil.which("qemu-aarch64")
    emulator = (qemu, "-L", "/usr/aarch64-linux-gnu")
    yield Target(
        "neon-qemu",
        lambda: RemoteBackend(
            "neon-qemu", Compiler((compiler,)), cpu.INSTRUCTION_SETS["neon"], emulator
        ),
        missing="" if compiler and qemu else "needs g++-aarch64-linux-gnu and qemu-user",
        max_elements=1 << 16,
    )


def _sanitized():
    flags = cpu.INSTRUCTION_SETS[cpu.usable_instruction_sets()[0]]
    flags = [*flags, "-O1", "-fsanitize=address"]
    # Both half types touch the same bytes.
    return Target("asan", lambda: RemoteBackend("asan", find_cxx(), flags), DTYPES[:2])


def _cuda():
    yield Target("cuda-host", host.HostBackend, missing=host.MISSING, max_elements=1 << 14)
    no_gpu = "" if torch.cuda.is_available() else "needs a GPU"
    yield Target("cuda-gpu", cuda.CudaBackend, device="cuda", missing=no_gpu)


def is_routine(target, dtype):
    """Whether `make test` runs every op so. Otherwise it runs one, in float32.

    Kernels share their loads and stores, which are most of what a type or a target changes.
    """
    is_in_use = target.name in (cpu.usable_instruction_sets()[0], "cuda-gpu")
    return is_in_use and dtype != torch.float16


def as_params(targets):
    return exhaustive_unless(lambda target: is_routine(target, torch.float32), targets)


TARGETS = [*_native(), *_emulated_neon(), _sanitized(), *_cuda()]
