"""A launch, worked out from shapes alone, so that it serves every call with those shapes."""

import ctypes
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch

from fused import torch_compat
from fused.launch.kernel import Kernel
from fused.launch.layout import Operand

# What an op passes to its kernel, by the names in args.h. What is left out is null or zero.
Fields = Mapping[str, Operand | int | float | None]


@dataclass(frozen=True)
class Pointer:
    field: int
    operand: Operand
    may_be_output: bool  # an output at the same address is computed in place


@dataclass(frozen=True)
class LaunchPlan:
    kernel: Kernel
    words: tuple[int, ...]  # the Args struct, with 1 for each pointer that will not be null
    pointers: tuple[Pointer, ...]
    inputs: int  # the slot of the first output
    bypass_cache: bool

    @classmethod
    def of(
        cls, kernel: Kernel, fields: Fields, inputs: int, in_place: bool, bypass_cache: bool
    ) -> "LaunchPlan":
        if unknown := fields.keys() - kernel.fields.keys():
            raise TypeError(f"{kernel.family}/args.h has no field {sorted(unknown)}")
        outputs = [v for v in fields.values() if isinstance(v, Operand) and v.slot >= inputs]
        words, pointers = [], []
        for index, (name, kind) in enumerate(kernel.fields.items()):
            value = fields.get(name)
            if value is not None and isinstance(value, Operand) != (kind == "pointer"):
                raise TypeError(f"{kernel.family}/args.h declares {name} as {kind}, not {value}")
            if isinstance(value, Operand):
                may_be_output = in_place and value.slot < inputs and _is_like_all(value, outputs)
                pointers.append(Pointer(index, value, may_be_output))
                value = 1
            words.append(_double_bits(value or 0) if kind == "double" else _word(value))
        return cls(kernel, tuple(words), tuple(pointers), inputs, bypass_cache)

    def struct(self, tensors: Sequence[torch.Tensor] = ()) -> "ctypes.Array[ctypes.c_int64]":
        """The Args struct, pointing at one tensor for each of `pointers`."""
        args = (ctypes.c_int64 * len(self.words))(*self.words)
        for pointer, tensor in zip(self.pointers, tensors, strict=False):
            is_read = pointer.operand.slot < self.inputs
            args[pointer.field] = (
                torch_compat.read_address(tensor) if is_read else tensor.data_ptr()
            )
        return args

    def gather(self, slots: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The tensor for each of `pointers`, copied where the kernel needs another layout."""
        tensors = []
        for pointer in self.pointers:
            operand, tensor = pointer.operand, slots[pointer.operand.slot]
            if tensor.untyped_storage().nbytes() == 0:
                raise RuntimeError("a tensor has elements, but its storage has been freed")
            if operand.copied:
                tensor = tensor.new_empty_strided(operand.shape, operand.strides).copy_(tensor)
            tensors.append(tensor)
        return tensors

    def outputs_overlap(self, slots: Sequence[torch.Tensor]) -> bool:
        """Whether writing an output could change another tensor that the kernel still uses."""
        used = [
            (p, slots[p.operand.slot].data_ptr()) for p in self.pointers if not p.operand.copied
        ]
        return any(
            start < written + output.operand.span and written < start + other.operand.span
            for output, written in used
            if output.operand.slot >= self.inputs
            for other, start in used
            if other is not output and not (other.may_be_output and start == written)
        )


def _is_like_all(operand: Operand, outputs: Sequence[Operand]) -> bool:
    return all(
        operand.dtype == out.dtype and operand.laid_out_as(out.shape, out.strides) is operand
        for out in outputs
    )


def _word(value: Any) -> int:
    """The runtime's symbolic sizes stay as they are."""
    return int(value or 0) if isinstance(value, int | float | None) else cast(int, value)


def _double_bits(value: float) -> int:
    return int(struct.unpack("q", struct.pack("d", value))[0])
