"""Linear layers that multiply in int8 or bfloat16: see csrc/narrow_linear."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fused.launch.kernel import Kernel
from fused.launch.kernel_op import KernelOp
from fused.launch.layout import Operand, Output, contiguous
from fused.launch.plan import Fields
from fused.runtime.kernels.activations import activate, activation_number
from fused.runtime.kernels.balance import balanced, pieces
from fused.runtime.kernels.rounding import BLOCK, padded, read_bytes, rotated, row_bytes
from fused.runtime.kernels.weight_formats import FromWeights, cut_into_panels

_HEAD_WORDS = 2


def byte_type(instruction_set: str) -> torch.dtype:
    """Unsigned bytes are raised by 128: kWeightOffset in csrc/simd/dots.h."""
    return torch.int8 if instruction_set == "neon" else torch.uint8


@dataclass(frozen=True)
class WordPacking(FromWeights):
    """Stacks (columns, depth) weights, as (panel, word, column, element of the word).

    For bytes, the balance comes before the weights.
    """

    columns: int
    depth: int
    width: int
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        per_word, head = (2, 0) if self.dtype == torch.bfloat16 else (4, _HEAD_WORDS)
        words = head + padded(self.depth) // per_word
        return -(-self.columns // self.width), words, self.width, per_word

    def write(self, *sources: Tensor, out: Tensor) -> None:
        is_half = self.dtype == torch.bfloat16
        weights = sources if is_half else sources[1:]
        panels = out.view(torch.int32)[..., 0]
        for piece in pieces(weights[0] if len(weights) == 1 else torch.cat(weights), self.width):
            rows = F.pad(piece, (0, -self.depth % BLOCK)).contiguous()
            words = rows.bfloat16() if is_half else self._bytes(rows, sources[0])
            count = -(-len(rows) // self.width)
            cut_into_panels(words.view(torch.int32), panels[:count])
            panels = panels[count:]

    def _bytes(self, rows: Tensor, balance: Tensor) -> Tensor:
        factors, centres = balance
        rows, is_centred = balanced(rows, centres, factors * BLOCK)
        values = rotated(rows)
        scales = values.abs().amax(1, keepdim=True) / 127
        whole = values.div_(scales).nan_to_num_(0, 0, 0).round_().clamp_(-127, 127)
        head = torch.cat([scales.where(scales.isfinite(), torch.nan), is_centred[:, None]], 1)
        stored = whole.add_(128 * (self.dtype == torch.uint8)).to(self.dtype)
        return torch.cat([head.view(self.dtype), stored], 1)


@dataclass(frozen=True)
class _DotKernel(Kernel):
    uses_dot_products: ClassVar[bool] = True


class NarrowLinear(KernelOp):
    """Takes rows that `rounding` has rounded, and a weight that `WordPacking` has packed."""

    name = "linear"

    def reference(
        self, rounded: Tensor, packed: Tensor, bias: Any, columns: int, depth: int, activation: str
    ) -> Tensor:
        rows = packed.transpose(1, 2).flatten(0, 1).flatten(1)[:columns].contiguous()
        if packed.dtype == torch.bfloat16:
            result = rounded.view(torch.bfloat16).double() @ rows.double().T
        else:
            whole, scale, shift = read_bytes(rounded)
            scales, is_centred = rows[:, : 4 * _HEAD_WORDS].view(torch.float32).T
            weight = rows[:, 4 * _HEAD_WORDS :].double() - 128 * (packed.dtype == torch.uint8)
            result = whole.double() @ weight.T * scale * scales + shift * is_centred
        return activate(result if bias is None else result + bias, activation).float()

    def kernel(self, rounded: Tensor, packed: Tensor, *_: Any) -> Kernel:
        name = "bfloat16" if packed.dtype == torch.bfloat16 else "int8"
        return _DotKernel("narrow_linear", name, torch.float32)

    def check(
        self, rounded: Tensor, packed: Tensor, bias: Any, columns: int, depth: int, _: str
    ) -> None:
        size = row_bytes(depth, torch.int8 if packed.dtype.itemsize == 1 else packed.dtype)
        packing = WordPacking(columns, depth, packed.shape[2], packed.dtype)
        if (rounded.shape[-1], tuple(packed.shape)) != (size, packing.shape):
            raise self.error(f"the rows and the weight were not both made for {depth} features")

    def outputs(
        self, rounded: Tensor, packed: Any, bias: Any, columns: int, *_: Any
    ) -> list[Output]:
        return [Output((*rounded.shape[:-1], columns), torch.float32)]

    def fields(
        self,
        out: Operand,
        rounded: Operand,
        packed: Operand,
        bias: Operand | None,
        columns: int,
        depth: int,
        activation: str,
    ) -> Fields:
        return {
            "rounded": rounded.contiguous(),
            "packed": packed,
            "bias": contiguous(bias),
            "out": out,
            "rows": math.prod(out.shape[:-1]),
            "depth": depth,
            "columns": columns,
            "activation": activation_number(activation),
        }


NARROW_LINEAR = NarrowLinear()
