"""Scaled dot-product attention on strided heads."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused.launch.kernel import Kernel
from fused.launch.kernel_op import KernelOp
from fused.launch.layout import Operand, Output
from fused.launch.plan import Fields
from fused.ops.broadcasting import result_shape

_MAX_WIDTH = 256  # kMaxWidth in csrc/attention/forward.cpp


class Attention(KernelOp):
    """Takes (query, key, value, mask, causal, scale). Key and value may have fewer heads."""

    name = "attention"

    def reference(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        causal: bool,
        scale: float | None,
    ) -> Tensor:
        grouped = query.shape[1] > key.shape[1]
        return F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=grouped
        )

    def kernel(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Any, *_: Any
    ) -> Kernel | None:
        batch, heads, queries, width = query.shape
        scores = (batch, heads, queries, key.shape[2])
        serves = (
            key.numel() > 0
            and key.shape == value.shape
            and (key.shape[0], heads % key.shape[1], key.shape[3]) == (batch, 0, width)
            and width <= _MAX_WIDTH
            and (mask is None or mask.dtype in (torch.bool, torch.float32))
            and (mask is None or result_shape(scores, mask.shape) == scores)
        )
        return Kernel("attention", "forward", torch.float32) if serves else None

    def outputs(self, query: Tensor, *_: Any) -> list[Output]:
        # With the heads of a token side by side, merging them afterwards is a view.
        return [Output(query.shape, query.dtype, (0, 2, 1, 3))]

    def fields(
        self,
        out: Operand,
        query: Operand,
        key: Operand,
        value: Operand,
        mask: Operand | None,
        causal: bool,
        scale: float | None,
    ) -> Fields:
        batch, heads, queries, width = query.shape
        fields: dict[str, Operand | float] = {
            "batch": batch,
            "heads": heads,
            "group": heads // key.shape[1],
            "queries": queries,
            "keys": key.shape[2],
            "width": width,
            "causal": causal,
            "scale": width**-0.5 if scale is None else scale,
        }

        def add(field: str, prefix: str, operand: Operand, shape: tuple[int, ...]) -> None:
            if shape[-1] > 1 and operand.strides_in(shape)[-1] != 1:
                wide = Output((*operand.shape[:-1], shape[-1]), operand.dtype)
                operand = operand.laid_out_as(wide.shape, wide.strides)
            fields[field] = operand
            for axis, stride in zip(
                ("batch", "head", "row"), operand.strides_in(shape), strict=False
            ):
                fields[f"{prefix}_{axis}"] = stride

        for name, operand in {"query": query, "key": key, "value": value, "out": out}.items():
            add(name, name, operand, operand.shape)
        if mask is not None:
            field = "visible" if mask.dtype == torch.bool else "bias"
            add(field, "mask", mask, (batch, heads, queries, key.shape[2]))
        return fields


ATTENTION = Attention()
