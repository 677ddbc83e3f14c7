"""Names one compiled kernel, and reads the layout of its arguments from its header."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch

from fused.launch.build import SOURCES

ELEMENT_TYPES = {torch.float32: "Float32", torch.bfloat16: "BFloat16", torch.float16: "Float16"}


@dataclass(frozen=True)
class Kernel:
    """The source `csrc/<family>/<direction>`, built for one element type."""

    family: str
    direction: str
    dtype: torch.dtype
    float32_parameters: bool = False
    # Whether the compiler may merge a product and a sum, and so skip a rounding, where it likes.
    may_contract: ClassVar[bool] = True
    # Whether it is built with the processor's instructions for narrow products, where it has any.
    uses_dot_products: ClassVar[bool] = False
    # A header that its C++ starts with, as many other kernels' does.
    prelude: ClassVar[str | None] = None

    @classmethod
    def for_tensors(
        cls, family: str, direction: str, first: torch.Tensor, *others: torch.Tensor | None
    ) -> "Kernel | None":
        """The kernel for tensors that share a dtype which the kernels know, else None."""
        alike = all(other is None or other.dtype == first.dtype for other in others)
        return (
            cls(family, direction, first.dtype) if alike and first.dtype in ELEMENT_TYPES else None
        )

    def __str__(self) -> str:
        mixed = " with float32 parameters" if self.float32_parameters else ""
        return f"{self.family} {self.direction}, {ELEMENT_TYPES[self.dtype].lower()}{mixed}"

    def source(self, suffix: str) -> Path:
        return SOURCES / self.family / f"{self.direction}{suffix}"

    def may_use_workspace(self, words: Sequence[int]) -> bool:
        """False spares asking the library, which would tie the runtime's plan to its sizes."""
        return True

    @property
    def defines(self) -> list[str]:
        element = ELEMENT_TYPES[self.dtype]
        parameter = "Float32" if self.float32_parameters else element
        return [f"-DFUSED_ELEMENT={element}", f"-DFUSED_PARAMETER={parameter}"]

    @property
    def fields(self) -> dict[str, str]:
        """The fields of its Args struct in order, each 'pointer', 'int64_t' or 'double'."""
        return _read_fields(SOURCES / self.family / "args.h")


@functools.cache
def _read_fields(header: Path) -> dict[str, str]:
    body = header.read_text(encoding="utf-8").partition("struct Args {")[2].partition("};")[0]
    fields = {}
    for declaration in re.sub(r"//.*", "", body).split(";")[:-1]:
        match = re.fullmatch(r"\s*(int64_t|double|(?:const )?\w+\*) (\w+)", declaration)
        if match is None:
            raise TypeError(f"{header}: '{declaration.strip()}' is no pointer, int64_t or double")
        fields[match[2]] = "pointer" if match[1].endswith("*") else match[1]
    return fields
