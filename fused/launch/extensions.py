"""Builds and loads the libraries that use Python's and torch's own headers."""

import importlib.util
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

import torch

from fused.launch.build import SOURCES, build, find_cxx
from fused.launch.errors import KernelUnavailableError

TORCH_ROOT = Path(torch.__file__).resolve().parent


def build_against_torch(name: str, source: str, *more_flags: str) -> Path:
    python_headers = Path(sysconfig.get_paths()["include"])
    if not (python_headers / "Python.h").exists():
        raise KernelUnavailableError("Python.h is missing; install it (`apt install python3-dev`)")
    flags = [
        "-std=c++20",
        "-O2",
        "-DNDEBUG",
        "-shared",
        "-fPIC",
        *more_flags,
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        f"-I{python_headers}",
        f"-I{TORCH_ROOT / 'include'}",
        f"-L{TORCH_ROOT / 'lib'}",
        *("-lc10", "-ltorch_cpu", "-ltorch_python"),
        *(("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()),
    ]
    versions = f"{torch.__version__} {torch.version.git_version} {sys.version}"
    return build(name, SOURCES / source, find_cxx(), flags, versions)


def import_extension(name: str, path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    return importlib.util.module_from_spec(spec)
