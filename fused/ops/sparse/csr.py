"""A sparse matrix as its three CSR tensors, which is how the ops take it, and its checks.

torch checks a sparse tensor only on request and its tensors can be edited afterwards, so every call
checks the structure again.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fused import torch_compat
from fused.dispatching.op import Schema
from fused.launch import tracing
from fused.launch.errors import ArgumentError
from fused.launch.layout import Operand
from fused.launch.plan import Fields

# crow_indices, col_indices and values, as torch.sparse_csr_tensor takes them.
Parts = tuple[Tensor, Tensor, Tensor]
# Kernels index with 32-bit lanes.
MAX_SIZE = 2**31 - 1


class StructureError(ArgumentError, IndexError):
    """Also an IndexError, as from torch."""


def hidden_from_compiler(function: Callable[..., Tensor], matrix: Any) -> Callable[..., Tensor]:
    """torch.compile leaves a frame with a sparse tensor alone, but would trace what that frame
    calls, and fails on the parts of the sparse tensor.
    """
    must_hide = isinstance(matrix, Tensor) and torch_compat.may_be_compiled()
    return torch.compiler.disable(function) if must_hide else function


def unpack(op: Schema, name: str, matrix: Any) -> tuple[Parts, int | None]:
    """The parts of a CSR tensor and its number of columns; or given parts, those and None."""
    if not isinstance(matrix, Tensor):
        is_sequence = isinstance(matrix, tuple | list) and len(matrix) == 3
        if not is_sequence or not all(isinstance(part, Tensor) for part in matrix):
            raise op.error(
                f"{name} must be a sparse tensor or three tensors (crow_indices, col_indices, "
                f"values), but is a {type(matrix).__name__}"
            )
        return tuple(matrix), None
    if matrix.layout != torch.sparse_csr:
        raise op.error(
            f"{name} must be sparse, in the CSR layout, but is {matrix.layout}; "
            "convert it with .to_sparse_csr()"
        )
    shape, offsets = matrix.shape, matrix.crow_indices()
    if len(shape) != 2:
        raise op.error(f"{name} must be a matrix, but has shape {tuple(shape)}")
    if offsets.numel() != shape[0] + 1:
        raise StructureError(
            f"{op.name}: {name} has {shape[0]} rows, so crow_indices must have {shape[0] + 1} "
            f"elements, but has {offsets.numel()}"
        )
    return (offsets, matrix.col_indices(), matrix.values()), shape[1]


def check_shapes(op: Schema, offsets: Tensor, columns: Tensor, values: Tensor) -> None:
    if offsets.dtype not in (torch.int32, torch.int64) or columns.dtype != offsets.dtype:
        raise op.error(
            "crow_indices and col_indices must both be int32 or both int64, "
            f"but are {offsets.dtype} and {columns.dtype}"
        )
    if offsets.dim() != 1 or offsets.shape[0] == 0:
        raise op.error(
            f"crow_indices must have shape (rows + 1,), but has shape {tuple(offsets.shape)}"
        )
    if values.dim() != 1 or columns.shape != values.shape:
        raise op.error(
            "col_indices and values must be vectors of one length, "
            f"but have shapes {tuple(columns.shape)} and {tuple(values.shape)}"
        )
    if offsets.shape[0] == 1 and values.shape[0] > 0:
        raise op.error(f"crow_indices describes no rows, but there are {values.shape[0]} values")


def check_structure(op: Schema, offsets: Tensor, columns: Tensor, width: int | None) -> None:
    """Raise an error that names the index at fault. Without a width, any column is valid."""
    entries = columns.shape[0]
    falls = offsets[1:] < offsets[:-1]
    if offsets.is_meta or torch.compiler.is_compiling() or not tracing.is_unobserved(offsets):
        # A tracer cannot branch on data, but it can record a check.
        sound = (offsets[0] == 0) & (offsets[-1] == entries) & ~falls.any()
        if width is not None:
            sound = sound & ~outside(columns, width).any()
        torch_compat.assert_traceably(sound, f"{op.name}: the CSR structure is malformed")
        return
    if (ends := (int(offsets[0]), int(offsets[-1]))) != (0, entries):
        raise StructureError(
            f"{op.name}: crow_indices must run from 0 to the number of values, {entries}, "
            f"but runs from {ends[0]} to {ends[1]}"
        )
    if falls.any():
        at = int(falls.nonzero()[0])
        raise StructureError(
            f"{op.name}: crow_indices must never fall, but element {at} is {int(offsets[at])} "
            f"and the next is {int(offsets[at + 1])}"
        )
    if width is not None:
        check_range(op, "col_indices", columns, width)


def outside(indices: Tensor, size: int) -> Tensor:
    return (indices < 0) | (indices.long() >= size)


def check_range(op: Schema, name: str, indices: Tensor, size: int) -> None:
    if (wrong := outside(indices, size)).any():
        at = int(wrong.nonzero()[0])
        raise StructureError(
            f"{op.name}: {name} must lie in [0, {size}), but element {at} is {int(indices[at])}"
        )


def row_of_each_entry(offsets: Tensor, entries: int) -> Tensor:
    """For sound offsets: an entry's row is the number of rows that end at or before it."""
    ends = offsets[1:].long()
    ending_at = ends.new_zeros(entries + 1).scatter_add(0, ends, torch.ones_like(ends))
    return ending_at.cumsum(0)[:-1]


def dtypes_for(first: Tensor, *others: Tensor | None) -> tuple[torch.dtype, torch.dtype]:
    """The dtype of a reference's result, and the one in which it sums."""
    dtype = first.dtype
    for other in others:
        dtype = dtype if other is None else torch.promote_types(dtype, other.dtype)
    return dtype, torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def fields(offsets: Operand, columns: Operand, values: Operand) -> Fields:
    return {
        "offsets": offsets.contiguous(),
        "columns": columns.contiguous(),
        "values": values.contiguous(),
        "entries": values.size,
        "wide_indices": offsets.dtype == torch.int64,
    }
