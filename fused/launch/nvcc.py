"""Finds NVIDIA's compiler, and says how to compile a kernel with it."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from fused.launch.build import Compiler, build, find_cxx
from fused.launch.errors import KernelUnavailableError
from fused.launch.kernel import Kernel

# The first release whose CUB has DeviceReduce::TransformReduce.
OLDEST = (12, 4)
# No --use_fast_math: the kernels choose their approximations one by one.
FLAGS = ["-std=c++17", "-O2"]
_USUAL_HOME = Path("/usr/local/cuda")


@dataclass(frozen=True)
class Gpus:
    """What kernels are built for."""

    architectures: tuple[int, ...]  # 90 for sm_90
    multiprocessors: int

    def __str__(self) -> str:
        return ", ".join(f"sm_{number}" for number in self.architectures)


@dataclass(frozen=True)
class Nvcc:
    path: Path
    version: tuple[int, int]
    architectures: tuple[int, ...]  # those that it can build for, oldest first

    def __str__(self) -> str:
        return f"nvcc {self.version[0]}.{self.version[1]} at {self.path}"

    def flags(self, kernel: Kernel, gpus: Gpus) -> list[str]:
        """For a library that links the CUDA runtime statically, and so needs only the driver."""
        if unknown := set(gpus.architectures) - set(self.architectures):
            raise KernelUnavailableError(
                f"{self} cannot build for sm_{min(unknown)}; set CUDA_HOME to a toolkit that can"
            )
        return [
            *FLAGS,
            *kernel.defines,
            *([] if kernel.may_contract else ["--fmad=false"]),
            f"-DFUSED_MULTIPROCESSORS={gpus.multiprocessors}",
            *(f"-gencode=arch=compute_{n},code=sm_{n}" for n in gpus.architectures),
            f"-ccbin={_host_compiler()}",
            "-shared",
            "-Xcompiler=-fPIC,-fvisibility=hidden",
            # NVIDIA's wheels have lib where nvcc expects lib64.
            f"-L{self.path.resolve().parents[1] / 'lib'}",
        ]

    def build(self, kernel: Kernel, gpus: Gpus) -> Path:
        source, flags = kernel.source(".cu"), self.flags(kernel, gpus)
        if not source.exists():
            raise KernelUnavailableError(f"{kernel} has no CUDA source; write {source}")
        return build(f"{kernel}, for {gpus}", source, Compiler((str(self.path),)), flags, str(self))


def _host_compiler() -> str:
    """nvcc takes one program, so CXX="ccache g++" gives g++."""
    return [word for word in find_cxx().command if shutil.which(word)][-1]


def find_nvcc(major: int | None = None) -> Nvcc:
    """The first nvcc that is recent enough and, if `major` is given, of that CUDA release."""
    if major is not None and major < OLDEST[0]:
        raise KernelUnavailableError(
            f"torch was built for CUDA {major}, which the kernels do not support; "
            f"install a build of torch for CUDA {OLDEST[0]} or later"
        )
    rejected = []
    for path in dict.fromkeys(_candidates()):
        nvcc = _describe(path)
        if nvcc and nvcc.version >= OLDEST and major in (None, nvcc.version[0]):
            return nvcc
        rejected.append(str(nvcc) if nvcc else f"{path}, which does not run")
    oldest = "{}.{}".format(*OLDEST)
    releases = {None: f"{oldest} or later", OLDEST[0]: f"{oldest} or a later {major}.x"}
    release = releases.get(major, f"{major}.x")
    reason = f" to match torch's CUDA {major}" if major else ""
    found = f"found only {' and '.join(rejected)}" if rejected else "none was found"
    raise KernelUnavailableError(
        f"the CUDA kernels need nvcc {release}{reason}, but {found}; {_how_to_install(major)}"
    )


def _how_to_install(major: int | None) -> str:
    if os.environ.get("CUDACXX"):
        return "unset CUDACXX, or set it to such an nvcc"
    toolkit = "install that CUDA toolkit and set CUDA_HOME"
    if major is not None and major < 13:  # earlier wheels hold only ptxas
        return toolkit
    wheels = f"cuda-toolkit[nvcc,cccl,crt,nvvm,cudart]=={major or 13}.*"
    return f"run `pip install '{wheels}'`, or {toolkit}"


def _candidates() -> Iterator[Path]:
    if chosen := os.environ.get("CUDACXX"):
        yield Path(shutil.which(chosen) or chosen)
        return
    homes = [Path(home) for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
    wheels = find_spec("nvidia")
    for folder in (wheels and wheels.submodule_search_locations) or ():
        homes += sorted(Path(folder).glob("cu[0-9]*"), reverse=True)
    on_path = shutil.which("nvcc")
    paths = [home / "bin" / "nvcc" for home in homes] + ([Path(on_path)] if on_path else [])
    yield from (path for path in [*paths, _USUAL_HOME / "bin" / "nvcc"] if path.exists())


def _describe(path: Path) -> Nvcc | None:
    release = re.search(r"release (\d+)\.(\d+)", _ask([path, "--version"]))
    if release is None:
        return None
    codes = re.findall(r"sm_(\d+)\b", _ask([path, "--list-gpu-code"]))
    return Nvcc(path, (int(release[1]), int(release[2])), tuple(sorted(map(int, codes))))


def _ask(command: Sequence[str | Path]) -> str:
    try:
        return subprocess.check_output(
            command, text=True, errors="replace", stderr=subprocess.DEVNULL, timeout=30
        )
    except (OSError, subprocess.SubprocessError):
        return ""
