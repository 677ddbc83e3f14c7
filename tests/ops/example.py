"""How an op tells the contract test what a valid call looks like."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

import fused.ops  # noqa: F401  (defines the ops)
from fused.ops.registry import OPS


@dataclass(frozen=True)
class Example:
    op_name: str
    label: str
    # (make, rows, width) -> the schema's arguments, all of them
    args: Callable
    # One of many that differ only in a formula, which tests of layouts and the like skip.
    variant: bool = False
    # It may allocate more than its results: scratch memory, or copies of operands that the kernel
    # cannot walk.
    copies: bool = False
    # (name, rows, width) of calls that between them launch each of the op's CUDA functions.
    cuda_paths: tuple = ()

    @property
    def op(self):
        return OPS[self.op_name]

    def __str__(self):
        return f"{self.op_name}-{self.label}"


def all_examples():
    files = sorted(Path(__file__).with_name("examples").glob("*.py"))
    modules = [importlib.import_module(f"tests.ops.examples.{file.stem}") for file in files]
    return [example for module in modules for example in module.EXAMPLES]


def _spike(x):
    x.view(-1)[:1] = 300
    return x


def _with(*specials):
    """Puts special values at the start, in the middle and in the last vector's tail."""

    def place(x):
        if x.numel():
            for position, special in zip((0, x.numel() // 2, -1), specials * 3, strict=False):
                x.view(-1)[position] = special
        return x

    return place


VALUES = {
    "normal": lambda x: x * 2,
    "zeros": lambda x: x * 0,
    "constant": lambda x: x * 0 + 1234,
    "tiny": lambda x: x * 1e-3,
    "wide": lambda x: x * 40,
    "far_from_zero": lambda x: x + 2000,
    "spike": _spike,
    "nan": _with(torch.nan),
    "infinities": _with(torch.inf, -torch.inf),
    "minus_infinity": _with(-torch.inf),
}


def _within(x, before, after):
    """x as a slice of longer rows, between values that would spoil a result."""
    padded = torch.nn.functional.pad(x, (before, after), value=torch.nan)
    return padded[..., before : before + x.shape[-1]]


def _reversed_axes(x):
    return x.permute(*reversed(range(x.dim())))


LAYOUTS = {
    "contiguous": lambda x: x,
    "misaligned": lambda x: _within(x.flatten(), 1, 1).view(x.shape),
    "sliced": lambda x: _within(x, 3, 2),
    "stepped": lambda x: _within(x.unsqueeze(-1), 0, 1)[..., 0],
    "transposed": lambda x: _reversed_axes(_reversed_axes(x).contiguous()),
    "expanded": lambda x: x[:1].expand(x.shape),
}


class Maker:
    """Seeded tensors, with the values and the layouts that a test has chosen."""

    def __init__(self, dtype, device="cpu", values="normal", layouts=("contiguous",), seed=0):
        self.dtype, self.device, self._values, self._layouts = dtype, device, values, list(layouts)
        self._generator = torch.Generator().manual_seed(seed)

    def __call__(self, *shape):
        """An activation."""
        return self.place(VALUES[self._values](self.normal(*shape)))

    def parameter(self, *shape, dtype=None):
        """A weight or a bias, whose values are always ordinary."""
        return self.place(self.normal(*shape), dtype)

    def integers(self, high, *shape):
        values = torch.randint(max(high, 1), shape, generator=self._generator)
        return values.to(self.device)

    def normal(self, *shape):
        return torch.randn(shape, generator=self._generator)

    def place(self, values, dtype=None):
        """Gives each tensor in turn the next of the layouts."""
        self._layouts.append(self._layouts.pop(0))
        values = values.to(self.device, dtype or self.dtype)
        return LAYOUTS[self._layouts[-1]](values) if values.dim() else values
