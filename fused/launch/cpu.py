"""The CPU backend: which instruction sets this machine has, and how to compile for them."""

import ctypes
import functools
import platform
from collections.abc import Set
from pathlib import Path

import torch

from fused import torch_compat
from fused.launch.backend import Backend, Context
from fused.launch.build import SOURCES, build, find_cxx
from fused.launch.errors import KernelUnavailableError
from fused.launch.kernel import Kernel

# No -ffast-math: the kernels rely on NaN, infinities and the order of their sums.
FLAGS = ["-std=c++17", "-O3", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast"]
SHARED_LIBRARY = ["-shared", "-fPIC", "-fvisibility=hidden"]

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
INSTRUCTION_SETS = {
    "avx512-bf16": [*_AVX512, "-mavx512bf16"],
    "avx512": _AVX512,
    "avx2": _AVX2,
    # GCC's early scheduling moves a tile's loads so far ahead that its sums leave the registers.
    "neon": ["-fno-schedule-insns"],
    "scalar": ["-DFUSED_SCALAR"],
}

# An output of this size and its inputs together overflow a typical last-level cache.
UNCACHED_BYTES = 16 << 20

# The part of the context that every launch shares. The shortcut reads it in place.
SETTINGS = Context(parallel_threshold=-1)


def usable_instruction_sets() -> list[str]:
    """Best first. Asking torch means that ATEN_CPU_CAPABILITY limits these kernels as well."""
    if platform.machine().lower() in ("aarch64", "arm64"):
        return ["neon", "scalar"]
    capability = torch.backends.cpu.get_cpu_capability()
    if capability == "AVX512":
        bf16 = ["avx512-bf16"] if "avx512_bf16" in torch_compat.cpu_features() else []
        return [*bf16, "avx512", "avx2", "scalar"]
    return ["avx2", "scalar"] if capability == "AVX2" else ["scalar"]


@functools.cache
def _attach_thread_pool() -> None:
    try:
        # From torch's stable C interface; a library's symbols include those of its dependencies.
        parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    except (OSError, AttributeError) as error:
        raise KernelUnavailableError(
            f"torch's thread pool is out of reach ({error}); the kernels need torch 2.11 or later "
            "on Linux or macOS"
        ) from error
    SETTINGS.parallel_for = ctypes.cast(parallel_for, ctypes.c_void_p)


def _dot_products(instruction_set: str, features: Set[str]) -> tuple[list[str], set[torch.dtype]]:
    """The flags for the kernels that multiply narrow types, and the types that they then can."""
    if instruction_set == "neon":
        if "dot" not in features:
            return [], set()
        if "bf16" not in features:
            return ["-march=armv8.2-a+dotprod"], {torch.int8}
        return ["-march=armv8.2-a+dotprod+bf16"], {torch.int8, torch.bfloat16}
    vnni = {"avx2": "avx_vnni", "scalar": None}.get(instruction_set, "avx512_vnni")
    flags = [f"-m{vnni.replace('_', '')}"] if vnni and vnni in features else []
    return flags, {torch.int8, *[torch.bfloat16] * (instruction_set == "avx512-bf16")}


def flags_of(kernel: Kernel) -> list[str]:
    """Those that come after FLAGS."""
    roundings = [] if kernel.may_contract else ["-ffp-contract=off"]
    return [*SHARED_LIBRARY, *kernel.defines, *roundings]


class CpuBackend(Backend):
    replayable = True

    def __init__(
        self, instruction_set: str | None = None, features: Set[str] | None = None
    ) -> None:
        """`features` are the processor's, by torch's names."""
        super().__init__()
        self.name = instruction_set or usable_instruction_sets()[0]
        features = torch_compat.cpu_features() if features is None else features
        self.dot_flags, self.product_types = _dot_products(self.name, features)

    def build(self, kernel: Kernel) -> Path:
        _attach_thread_pool()
        flags = [*FLAGS, *INSTRUCTION_SETS[self.name], *flags_of(kernel)]
        flags += self.dot_flags if kernel.uses_dot_products else []
        name, source = f"{kernel}, for {self.name}", kernel.source(".cpp")
        return build(name, source, find_cxx(), flags, prelude=kernel.prelude)

    def context(self, device: torch.device) -> Context:
        context = Context.from_buffer_copy(SETTINGS)
        context.threads = torch.get_num_threads()
        return context


def build_helper(name: str, source: str) -> Path:
    """A library that holds no kernel, and so serves every instruction set."""
    return build(name, SOURCES / source, find_cxx(), [*FLAGS, *SHARED_LIBRARY])
