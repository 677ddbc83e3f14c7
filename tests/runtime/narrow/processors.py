"""Each set of instructions for narrow products: on this processor if it has them, or emulated."""

import functools
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from fused import torch_compat
from fused.launch import cpu
from fused.launch.build import Compiler, build, find_cxx
from tests.ops.remote import RemoteBackend

_SHIM = Path(__file__).with_name("through_simde.h")
_NEWEST = {"avx512_vnni", "avx512_bf16"}


@dataclass(frozen=True)
class Processor:
    name: str
    instruction_set: str
    create: Callable
    has_bfloat16: bool = False
    missing: str = ""

    @functools.cached_property
    def backend(self):
        return self.create()


class ThroughSimde(cpu.CpuBackend):
    def __init__(self, instruction_set, features, pretences):
        super().__init__(instruction_set, features)
        self._flags = [*cpu.INSTRUCTION_SETS["avx2"], *(f"-DPRETEND_{p}" for p in pretences)]

    def build(self, kernel):
        if kernel.uses_dot_products:
            super().build(kernel)  # The real instructions must compile too.
        flags = [*cpu.FLAGS, *self._flags, "-O1", "-Wno-psabi", *cpu.flags_of(kernel)]
        name, source = f"{kernel}, through SIMDe", kernel.source(".cpp")
        return build(name, source, find_cxx(), [*flags, "-include", str(_SHIM)], _SHIM.read_text())


def _x86(name, instruction_set, features, *pretences):
    usable, has_bfloat16 = cpu.usable_instruction_sets(), "avx512_bf16" in features
    if instruction_set in usable and features <= torch_compat.cpu_features():
        create = functools.partial(cpu.CpuBackend, instruction_set, features)
        return Processor(name, instruction_set, create, has_bfloat16)
    create = functools.partial(ThroughSimde, instruction_set, features, pretences)
    has_simde = "avx2" in usable and Path("/usr/include/simde").is_dir()
    missing = "" if has_simde else "needs AVX2 and libsimde-dev"
    return Processor(name, instruction_set, create, has_bfloat16, missing)


def _neon():
    if "neon" in cpu.usable_instruction_sets():
        features = torch_compat.cpu_features()
        missing = "" if "dot" in features else "needs Arm's dot products"
        return Processor("neon", "neon", cpu.CpuBackend, "bf16" in features, missing)
    compiler, qemu = shutil.which("aarch64-linux-gnu-g++"), shutil.which("qemu-aarch64")
    flags = [*cpu.INSTRUCTION_SETS["neon"], *cpu.CpuBackend("neon", {"dot", "bf16"}).dot_flags]
    emulator = (qemu, "-cpu", "max", "-L", "/usr/aarch64-linux-gnu")
    missing = "" if compiler and qemu else "needs g++-aarch64-linux-gnu and qemu-user"
    create = functools.partial(RemoteBackend, "neon-dot", Compiler((compiler,)), flags, emulator)
    return Processor("neon", "neon", create, True, missing)


def _sanitized():
    own = cpu.CpuBackend()
    flags = [*cpu.INSTRUCTION_SETS[own.name], *own.dot_flags, "-O1", "-fsanitize=address"]
    create = functools.partial(RemoteBackend, "asan-dot", find_cxx(), flags)
    missing = "" if own.product_types else "needs dot products"
    return Processor("asan", own.name, create, torch.bfloat16 in own.product_types, missing)


_OWN = cpu.CpuBackend()
OWN = Processor(
    "own",
    _OWN.name,
    lambda: _OWN,
    torch.bfloat16 in _OWN.product_types,
    "" if _OWN.product_types else "needs dot products",
)
NEWEST = _x86("avx512-vnni", "avx512-bf16", _NEWEST, "AVX512", "VNNI_AND_BF16")
PROCESSORS = [
    OWN,
    NEWEST,
    _x86("avx512", "avx512", set(), "AVX512"),
    _x86("avx-vnni", "avx2", {"avx_vnni"}, "AVX_VNNI"),
    _x86("avx2", "avx2", set()),
    _neon(),
    Processor("scalar", "scalar", functools.partial(cpu.CpuBackend, "scalar")),
    _sanitized(),
]
