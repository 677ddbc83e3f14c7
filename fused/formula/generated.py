"""A kernel whose source was printed, and which the backends build like any other."""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from fused.files import cache_dir, replacing
from fused.launch.errors import KernelUnavailableError
from fused.launch.kernel import Kernel


@dataclass(frozen=True, kw_only=True)
class GeneratedKernel(Kernel):
    """Formulas that differ only in sizes and numbers give equal kernels, which share a build."""

    cpu_source: str = field(repr=False)
    cuda_source: str = field(repr=False)
    words: tuple[int, int, int] = field(repr=False)  # pointers, integers and numbers, in Args
    # A value that two sweeps compute must come out the same in both, as a maximum's gradient shows.
    may_contract: ClassVar[bool] = False
    prelude: ClassVar[str | None] = "formula/cpu_prelude.h"

    def __str__(self) -> str:
        return f"formula {_digest(self.cpu_source)[:8]} {self.direction}"

    def source(self, suffix: str) -> Path:
        text = self.cuda_source if suffix == ".cu" else self.cpu_source
        path = cache_dir() / "kernels" / f"formula-{_digest(text)}{suffix}"
        try:
            if not path.exists() or path.read_bytes() != text.encode():
                path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(path) as partial:
                    partial.write_bytes(text.encode())
        except OSError as error:
            raise KernelUnavailableError(
                f"cannot write {self}: {error}; FUSED_CACHE_DIR chooses another cache folder"
            ) from error
        return path

    def may_use_workspace(self, words: Sequence[int]) -> bool:
        keeps_in_workspace = words[sum(self.words[:2]) - 1]
        return self.direction == "backward" or bool(keeps_in_workspace)

    @functools.cached_property
    def fields(self) -> dict[str, str]:
        """The arrays of Args in csrc/formula/call.h, whose elements go by their places."""
        kinds = zip(("pointer", "int64_t", "double"), self.words, strict=True)
        return {str(k): kind for k, kind in enumerate(k for k, n in kinds for _ in range(n))}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]


@dataclass(frozen=True)
class Generated:
    kernel: GeneratedKernel
    spans: tuple[int, ...]  # in Args, after the first
    kept: int  # rows that the CPU's sweeps leave for each other
