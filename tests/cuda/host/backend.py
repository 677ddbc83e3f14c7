"""Runs the CUDA sources on CPU tensors: see device.cpp and memory.h."""

import ctypes
import functools
import hashlib
import platform
import re
import subprocess
import threading
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import torch

from fused.launch.backend import Backend, Context
from fused.launch.build import SOURCES, Compiler, build
from fused.launch.layout import span

HERE = Path(__file__).parent
# So few that small inputs are split among blocks, and that blocks loop over their work.
MULTIPROCESSORS = 2
# The hooks in memory.h are those that GCC calls.
COMPILER = Compiler(("g++",))
_FLAGS = ["-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", f"-I{HERE / 'include'}"]
_CHECKED = [
    "-O1",
    "-fno-strict-aliasing",
    "-fsanitize=thread,alignment",
    "-fno-sanitize-recover=all",
    "--param=tsan-instrument-func-entry-exit=0",
    "-nodefaultlibs",  # or the sanitizers' own libraries would be linked
]
# The device is one set of static variables.
_in_use = threading.Lock()


def _why_missing():
    try:
        macros = subprocess.check_output(["g++", "-dM", "-E", "-xc++", "/dev/null"], text=True)
    except (OSError, subprocess.CalledProcessError):
        macros = ""
    usable = "__FLT16_MAX__" in macros and "__clang__" not in macros
    return "" if usable and platform.system() == "Linux" else "needs Linux and g++ 12 or later"


MISSING = _why_missing()


class _Launch(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in ("kernel", "stream", "blocks", "x", "y"))


@dataclass(frozen=True)
class Launch:
    kernel: int  # its address
    stream: int
    blocks: int
    threads: tuple


@functools.cache
def _headers_digest():
    headers = sorted(path for path in (HERE / "include").rglob("*") if path.is_file())
    return hashlib.sha256(b"".join(path.read_bytes() for path in headers)).hexdigest()


@functools.cache
def _device_path():
    flags = [*_FLAGS, "-O2", "-ldl"]
    return build("the host's CUDA device", HERE / "device.cpp", COMPILER, flags, _headers_digest())


@functools.cache
def device():
    library = ctypes.CDLL(str(_device_path()))
    library.device_take_launch.restype = ctypes.c_bool
    return library


def take_launches():
    """The launches since the last call."""
    found, raw = [], _Launch()
    while device().device_take_launch(ctypes.byref(raw)):
        found.append(Launch(raw.kernel, raw.stream, raw.blocks, (raw.x, raw.y)))
    return found


def allow(buffers):
    """Lets kernels touch only these (address, bytes, writable)."""
    words = [int(word) for buffer in buffers for word in buffer]
    device().device_set_buffers(
        (ctypes.c_uint64 * len(words))(*words), ctypes.c_int64(len(buffers))
    )


@functools.cache
def _global_names():
    text = "".join(path.read_text() for path in SOURCES.glob("*/*.cu*"))
    return re.findall(r"__global__ void \w+\(.*?\)\s+(\w+)\(", text)


class HostBackend(Backend):
    name = "cuda-host"
    STREAM = 0x5EED

    def __init__(self, sources=SOURCES):
        super().__init__()
        self._sources = sources
        self.launches = deque(maxlen=100)  # the latest

    def build(self, kernel):
        source = kernel.source(".cu")
        if source.is_relative_to(SOURCES):
            source = self._sources / source.relative_to(SOURCES)
        flags = [*_FLAGS, *_CHECKED, *kernel.defines, f"-DFUSED_MULTIPROCESSORS={MULTIPROCESSORS}"]
        flags += ["-xnone", str(_device_path()), "-lm", "-lc", "-Wl,--no-undefined"]
        compiler = Compiler((*COMPILER.command, "-xc++"))
        return build(f"{kernel}, for {self.name}", source, compiler, flags, _headers_digest())

    def functions(self, kernel):
        """The address and the name of each __global__ function in the kernel's library."""
        listing = subprocess.check_output(["nm", "-C", "--defined-only", self.build(kernel)])
        symbols = re.findall(r"^(\w+) [tTW] (?:void )?(.*)$", listing.decode(), re.MULTILINE)
        offsets = {name.replace("fused::", ""): int(offset, 16) for offset, name in symbols}
        base = ctypes.cast(self.library(kernel).run, ctypes.c_void_p).value - offsets["fused_run"]
        entry = re.compile(rf"(cub::device_wide_reduce|{'|'.join(_global_names())})(<[^(]*>)?\(")
        return {
            base + offset: match[0][:-1]
            for name, offset in offsets.items()
            if (match := entry.match(name)) and "lambda" not in name
        }

    def context(self, device):
        return Context(stream=self.STREAM)

    def launch(self, plan, tensors):
        library, context = self.library(plan.kernel), self.context(tensors[0].device)
        # All ones is NaN, so a part that is read but was never written spoils the result.
        workspace = torch.full((library.workspace_bytes(plan),), 255, dtype=torch.uint8)
        context.workspace = workspace.data_ptr()
        buffers = [
            (t.data_ptr(), span(t.shape, t.stride(), t.dtype), pointer.operand.slot >= plan.inputs)
            for pointer, t in zip(plan.pointers, tensors, strict=True)
        ]
        with _in_use:
            allow([*buffers, (workspace.data_ptr(), workspace.nbytes, True)])
            complaint = library.run(plan.struct(tensors), ctypes.byref(context))
            launches = take_launches()
        assert all(launch.stream == self.STREAM for launch in launches)
        self.launches += launches
        return complaint.decode() if complaint else None
