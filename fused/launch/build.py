"""Compiles one source file into a shared library in the per-user cache."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from fused.files import cache_dir, replacing
from fused.launch.errors import KernelUnavailableError

SOURCES = Path(__file__).parents[1] / "csrc"
_LOCAL_INCLUDE = re.compile(rb'^\s*#\s*include\s+"([^"]+)"', re.MULTILINE)
_ERROR_LINES = 20


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]

    @property
    def identity(self) -> str:
        """Changes when the compiler is replaced, and is found without running it."""
        programs = [Path(found).resolve() for word in self.command if (found := shutil.which(word))]
        stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in programs]
        return repr((self.command[1:], stamps))


def find_cxx() -> Compiler:
    """The compiler that CXX names, or else the first usual one on PATH."""
    chosen = shlex.split(os.environ.get("CXX", ""))
    for name, *options in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if path := shutil.which(name):
            return Compiler((path, *options))
    problem = f"CXX names {chosen[0]}, which was not found" if chosen else "no C++ compiler on PATH"
    raise KernelUnavailableError(
        f"{problem}; install g++ or clang++ (`apt install g++`, `xcode-select --install`), "
        "or set CXX to a compiler"
    )


def _digest(source: Path, settings: Sequence[str]) -> str:
    """A hash of the settings, the source and every header of ours that it can include."""
    digest = hashlib.sha256(repr(list(settings)).encode())
    files = [source.resolve()]
    for path in files:
        text = path.read_bytes()
        digest.update(hashlib.sha256(text).digest())
        for name in _LOCAL_INCLUDE.findall(text):
            places = ((folder / name.decode()).resolve() for folder in (path.parent, SOURCES))
            header = next(filter(Path.exists, places), None)
            if header is not None and header not in files:
                files.append(header)
    return digest.hexdigest()[:20]


def build(
    name: str,
    source: Path,
    compiler: Compiler,
    flags: Sequence[str],
    depends_on: str = "",
    prelude: str | None = None,
) -> Path:
    """The library for this source, compiled now unless an identical build is in the cache.

    `depends_on` is whatever else changes the result, such as the version of foreign headers.
    `prelude` is a header of ours that the source starts with, and that is compiled only once.
    """
    digest = _digest(source, [compiler.identity, *flags, depends_on])
    library = cache_dir() / "kernels" / f"{re.sub(r'[^a-z0-9]+', '-', name.lower())}-{digest}.so"

    def command() -> list[str]:
        folders = [_precompiled(prelude, compiler, flags), SOURCES] if prelude else [SOURCES]
        return [*compiler.command, *(f"-I{folder}" for folder in folders), str(source), *flags]

    _ensure(name, command, library)
    return library


def _precompiled(header: str, compiler: Compiler, flags: Sequence[str]) -> Path:
    """A folder in which GCC finds the header parsed, which is most of a small kernel's build."""
    digest = _digest(SOURCES / header, [compiler.identity, *flags, str(SOURCES)])
    folder = cache_dir() / "kernels" / f"headers-{digest}"
    command = [*compiler.command, "-xc++-header", str(SOURCES / header), *flags]
    with suppress(KernelUnavailableError):  # The kernel's own build says what is wrong.
        _ensure("the formulas' headers", lambda: command, folder / f"{header}.gch")
    return folder


def _ensure(name: str, command: Callable[[], list[str]], output: Path) -> None:
    try:
        if not _is_intact(output):
            output.parent.mkdir(parents=True, exist_ok=True)
            # The system drops the lock of a killed process, and the name appears only when whole.
            with FileLock(output.with_suffix(".lock")):
                if not _is_intact(output):
                    _compile(name, command(), output)
    except OSError as error:
        raise KernelUnavailableError(
            f"cannot build {name}: {error}; FUSED_CACHE_DIR chooses another cache folder"
        ) from error


def _checksum(path: Path) -> bytes:
    return b"%08x" % zlib.crc32(path.read_bytes())


def _is_intact(library: Path) -> bool:
    """Loading one that a full disk or a bad copy has damaged would kill the process."""
    try:
        return library.with_suffix(".crc").read_bytes() == _checksum(library)
    except FileNotFoundError:
        return False


def _compile(name: str, command: list[str], library: Path) -> None:
    # Jupyter paints standard error red, and there no program reads standard output.
    in_notebook = type(sys.stdout).__module__.startswith("ipykernel")
    stream = sys.stdout if in_notebook else sys.stderr
    print(f"fused: compiling {name} (first use only)", file=stream, flush=True)
    for left_by_a_kill in library.parent.glob(f".{library.name}.*"):
        left_by_a_kill.unlink(missing_ok=True)
    with replacing(library) as partial:
        done = subprocess.run(
            [*command, "-o", str(partial)], capture_output=True, text=True, errors="replace"
        )
        if done.returncode != 0:
            output = "\n".join(done.stderr.splitlines()[:_ERROR_LINES])
            raise KernelUnavailableError(
                f"{command[0]} failed on {name} (status {done.returncode}); "
                f"`fused doctor` checks the compilers; set CXX to choose the C++ one\n{output}"
            )
        library.with_suffix(".crc").write_bytes(_checksum(partial))
