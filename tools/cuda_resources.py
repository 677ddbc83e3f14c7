"""Prints the registers and shared memory of each hot CUDA kernel. It needs nvcc, but no GPU.

Example: python -m tools.cuda_resources --architecture 90
"""

import argparse
import os
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from fused.launch.build import SOURCES
from fused.launch.kernel import ELEMENT_TYPES, Kernel
from fused.launch.nvcc import Gpus, Nvcc, find_nvcc
from fused.text.tables.layout import Table
from fused.text.tables.markdown import table_markdown

# An H100's. It sizes grids on the host, so registers do not depend on it.
_MULTIPROCESSORS = 132
_ENTRY = re.compile(
    r"Compiling entry function '(?P<symbol>\w+)'.*?(?P<stack>\d+) bytes stack frame"
    r".*?Used (?P<registers>\d+) registers(?P<rest>[^\n]*)",
    re.DOTALL,
)


@dataclass(frozen=True)
class Function:
    """A __global__ function, as compiled."""

    name: str
    # It takes 128-bit packs, unlike the paths for unaligned tensors and the small helpers.
    is_hot: bool
    registers: int
    shared_bytes: int
    local_bytes: int  # spills, and arrays that did not stay in registers
    packed_loads: bool


def all_kernels(dtype: torch.dtype) -> list[Kernel]:
    return [Kernel(path.parent.name, path.stem, dtype) for path in sorted(SOURCES.glob("*/*.cu"))]


def compile_for(
    nvcc: Nvcc, kernel: Kernel, architecture: int, link: bool = False
) -> list[Function]:
    """Compiles afresh, with a GPU host's flags: the device's code, or with `link` the library."""
    flags = [*nvcc.flags(kernel, Gpus((architecture,), _MULTIPROCESSORS)), f"-I{SOURCES}"]
    if not link:
        flags[flags.index("-shared")] = "--cubin"
    with tempfile.TemporaryDirectory() as folder:
        checks = ["--resource-usage", "--Werror=all-warnings", "--keep", f"--keep-dir={folder}"]
        command = [str(nvcc.path), str(kernel.source(".cu")), *flags, *checks, "-o", f"{folder}/so"]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode != 0:
            raise RuntimeError(f"nvcc failed on {kernel}:\n{done.stderr}")
        return parse_report(done.stderr, next(Path(folder).glob("*.ptx")).read_text())


def parse_report(report: str, ptx: str) -> list[Function]:
    bodies = {text.partition("(")[0].strip(): text for text in ptx.split(".entry ")[1:]}
    functions = []
    for entry in _ENTRY.finditer(report):
        symbol, shared = entry["symbol"], re.search(r"(\d+) bytes smem", entry["rest"])
        functions.append(
            Function(
                _name(symbol),
                is_hot=bool(re.search(r"4TileILi[48]E|18DeviceReduceKernel", symbol)),
                registers=int(entry["registers"]),
                shared_bytes=int(shared[1]) if shared else 0,
                local_bytes=int(entry["stack"]),
                packed_loads=bool(
                    re.search(r"ld\.global[.\w]*\.(v4\.\w32|v2\.\w64)", bodies.get(symbol, ""))
                ),
            )
        )
    return functions


def _name(symbol: str) -> str:
    """The function's own name, and the template argument that follows its tile."""
    start = re.match(r"_ZN5fused(\d+)", symbol)
    if start is None:
        return "CUB's reduction"
    name = symbol[start.end() : start.end() + int(start[1])]
    variant = re.search(r"4TileILi\d+ELi\d+EEELb([01])E", symbol)
    if variant is None:
        return name
    return f"{name}<{('false', 'true')[int(variant[1])]}>"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architecture", type=int, default=90, help="90 for sm_90")
    nvcc, architecture = find_nvcc(), parser.parse_args().architecture
    kernels = [kernel for dtype in ELEMENT_TYPES for kernel in all_kernels(dtype)]
    cells: dict[str, list[str]] = {}
    with ThreadPoolExecutor(os.cpu_count()) as compilers:
        for functions in compilers.map(lambda k: compile_for(nvcc, k, architecture), kernels):
            for found in (function for function in functions if function.is_hot):
                spilled = f", {found.local_bytes} B spilled" if found.local_bytes else ""
                cell = f"{found.registers}, {found.shared_bytes} B{spilled}"
                cells.setdefault(found.name, []).append(cell)
    header = ["Kernel", *map(str.lower, ELEMENT_TYPES.values())]
    rows = ([name, *row] for name, row in sorted(cells.items()))
    print(table_markdown(Table.of([header, *rows])))


if __name__ == "__main__":
    main()
