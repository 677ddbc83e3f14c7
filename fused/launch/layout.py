"""Tensors without their data, which is all that planning a launch may look at."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Strides with no gaps, for axes that lie in `order` from outermost to innermost."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        size = shape[axis]
        step = step * (torch.sym_max(size, 1) if isinstance(size, torch.SymInt) else max(size, 1))
    return tuple(strides)


def span(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> int:
    """Bytes from a tensor's first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return (last + 1) * dtype.itemsize


def memory_order(x: "torch.Tensor | Operand") -> list[int]:
    """The axes from outermost to innermost, as a result that follows x's layout has them."""
    if isinstance(x, Operand):
        strides, is_contiguous = x.strides, x.contiguous() is x
    else:
        strides, is_contiguous = x.stride(), x.is_contiguous()
    axes = list(range(len(strides)))
    if is_contiguous or any(stride == 0 for stride in strides):
        return axes
    return sorted(axes, key=lambda axis: -strides[axis])


@dataclass(frozen=True)
class Output:
    """A result to allocate. It is contiguous unless `order` says otherwise."""

    shape: Sequence[int]
    dtype: torch.dtype
    order: Sequence[int] | None = None

    @property
    def strides(self) -> tuple[int, ...]:
        return dense_strides(self.shape, self.order)

    def allocate(self, device: torch.device) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    def is_layout_of(self, tensor: torch.Tensor) -> bool:
        strides = zip(self.shape, self.strides, tensor.stride(), strict=True)
        return all(size == 1 or wanted == found for size, wanted, found in strides)


@dataclass(frozen=True)
class Operand:
    """One tensor of a call, as a kernel will see it. Slots number the inputs, then the outputs."""

    slot: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    copied: bool = False  # into this shape and these strides, before the launch

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        return span(self.shape, self.strides, self.dtype)

    def strides_in(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Its strides when broadcast to `shape`; 0 for any axis of size one."""
        own = (0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True))
        return (0,) * (len(shape) - len(self.shape)) + tuple(own)

    def laid_out_as(self, shape: Sequence[int], strides: Sequence[int]) -> "Operand":
        """Itself if it already has this layout, or else a copy that does."""
        wanted = replace(self, shape=tuple(shape), strides=tuple(strides), copied=True)
        return self if self.strides_in(shape) == wanted.strides_in(shape) else wanted

    def contiguous(self) -> "Operand":
        return self.laid_out_as(self.shape, dense_strides(self.shape))

    def as_rows(self, shape: Sequence[int], row_axes: int) -> tuple["Operand", int]:
        """As contiguous rows over the last `row_axes` of `shape`, and the stride between them."""
        strides, split = self.strides_in(shape), len(shape) - row_axes
        leading = merge_axes(shape[:split], [strides[:split]])
        trailing = merge_axes(shape[split:], [strides[split:]])
        width = math.prod(shape[split:])
        if len(leading) <= 1 and trailing in ([], [Axis(width, (1,))]):
            return self, leading[0].strides[0] if leading else width
        return self.laid_out_as(shape, dense_strides(shape)), width


@dataclass(frozen=True)
class Axis:
    size: int
    strides: tuple[int, ...]  # one for each operand


def merge_axes(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[Axis]:
    """The fewest axes that walk every operand in the same order as `shape` does."""
    merged: list[Axis] = []
    for size, steps in zip(shape, zip(*strides, strict=True), strict=True):
        if merged and size > 1 and merged[-1].strides == tuple(step * size for step in steps):
            merged[-1] = Axis(merged[-1].size * size, steps)
        elif size > 1:
            merged.append(Axis(size, steps))
    return merged


def contiguous(operand: Operand | None) -> Operand | None:
    return operand and operand.contiguous()


def around_axes(x: Operand, first: int, stop: int) -> dict[str, Operand | int]:
    """The fields of a kernel that works along axes [first, stop) of x: see csrc/sum/args.h."""
    inner = math.prod(x.shape[stop:])
    x, stride = x.as_rows(x.shape, len(x.shape) - first) if inner == 1 else (x.contiguous(), 0)
    outer, length = math.prod(x.shape[:first]), math.prod(x.shape[first:stop])
    return {"x": x, "x_stride": stride, "outer": outer, "length": length, "inner": inner}
