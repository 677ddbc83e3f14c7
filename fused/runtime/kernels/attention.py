"""Scaled dot-product attention on strided heads."""

from collections.abc import Sequence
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
    """Takes (query, key, value, mask, causal, scale). Key and value may have fewer heads.

    Two more arguments are rows that follow those of key and value, which may be in a half type.
    """

    name = "attention"

    def reference(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        causal: bool,
        scale: float | None,
        *new: Tensor,
    ) -> Tensor:
        key, value = _joined(query, key, value, new)
        grouped = query.shape[1] > key.shape[1]
        return F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=grouped
        )

    def kernel(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Any, _: Any, __: Any, *new: Tensor
    ) -> Kernel | None:
        batch, heads, queries, width = query.shape
        scores = (batch, heads, queries, _count(key, new))
        serves = (
            key.numel() > 0
            and _are_alike(key, value, new)
            and (key.shape[0], heads % key.shape[1], key.shape[3]) == (batch, 0, width)
            and width <= _MAX_WIDTH
            and (mask is None or mask.dtype in (torch.bool, torch.float32))
            and (mask is None or result_shape(scores, mask.shape) == scores)
        )
        return Kernel("attention", "forward", key.dtype) if serves else None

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
        *new: Operand,
    ) -> Fields:
        (batch, heads, queries, width), keys = query.shape, _count(key, new)
        fields: dict[str, Operand | float] = {
            "batch": batch,
            "heads": heads,
            "group": heads // key.shape[1],
            "queries": queries,
            "keys": keys,
            **_new_rows(new),
            "width": width,
            "causal": causal,
            "scale": width**-0.5 if scale is None else scale,
        }
        for name, operand in {"query": query, "key": key, "value": value, "out": out}.items():
            fields |= _rows(name, name, operand, operand.shape)
        if mask is not None:
            field = "visible" if mask.dtype == torch.bool else "bias"
            fields |= _rows(field, "mask", mask, (batch, heads, queries, keys))
        return fields


class SpelledAttention(KernelOp):
    """Attention as a model writes it out, which `reference` shows.

    A tensor with three axes has batch and heads in the first. If the query is one, `merged_heads`
    says how many heads there are. Otherwise key and value may have fewer.
    """

    name = "attention"

    def reference(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        late_bias: Tensor | None,
        hidden: Tensor | None,
        merged_heads: int | None,
        scale: float,
        cap: float | None,
        fill: float,
        *new: Tensor,
    ) -> Tensor:
        key, value = _joined(query, key, value, new)
        heads = merged_heads or query.shape[1]

        def apart(x: Tensor) -> Tensor:
            return x.unflatten(0, (-1, heads)) if x.dim() == 3 and len(x) > 1 else x

        if query.dim() == 4 and key.shape[1] != heads:
            key, value = (x.repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
        product = query @ key.mT
        scores = apart(product) * scale
        scores = scores if bias is None else scores + apart(bias)
        scores = scores if cap is None else cap * scores.tanh()
        scores = scores if late_bias is None else scores + apart(late_bias)
        scores = scores if hidden is None else scores.masked_fill(apart(hidden), fill)
        return scores.softmax(-1).reshape(product.shape) @ value

    def kernel(self, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Kernel | None:
        serves = _are_alike(key, value, rest[7:]) and query.shape[-1] <= _MAX_WIDTH
        return Kernel("attention", "forward", key.dtype) if serves else None

    def outputs(self, query: Tensor, *_: Any) -> list[Output]:
        return [Output(query.shape, query.dtype, (0, 2, 1, 3) if query.dim() == 4 else None)]

    def fields(
        self,
        out: Operand,
        query: Operand,
        key: Operand,
        value: Operand,
        bias: Operand | None,
        late_bias: Operand | None,
        hidden: Operand | None,
        merged_heads: int | None,
        scale: float,
        cap: float | None,
        fill: float,
        *new: Operand,
    ) -> Fields:
        is_merged, heads = merged_heads is not None, merged_heads or query.shape[1]
        batch = query.shape[0] // heads if is_merged else query.shape[0]
        queries, keys = query.shape[-2], _count(key, new)
        fields: dict[str, Operand | float] = {
            "batch": batch,
            "heads": heads,
            "group": 1 if is_merged else heads // key.shape[1],
            "queries": queries,
            "keys": keys,
            **_new_rows(new),
            "width": query.shape[-1],
            "blind_is_nan": True,
            "scale": scale,
            "cap": cap or 0,
            "fill": fill,
        }
        for name, operand in {"query": query, "key": key, "value": value, "out": out}.items():
            fields |= _rows(name, name, operand, operand.shape, heads)
        masks = (
            ("bias", "mask", bias),
            ("late_bias", "late", late_bias),
            ("hidden", "hidden", hidden),
        )
        for field, prefix, mask in masks:
            if mask is not None:
                leading = (batch * heads,) if len(mask.shape) == 3 else (batch, heads)
                fields |= _rows(field, prefix, mask, (*leading, queries, keys), heads)
        return fields


def _joined(query: Tensor, key: Tensor, value: Tensor, new: Sequence[Tensor]) -> list[Tensor]:
    old = [key.to(query.dtype), value.to(query.dtype)]
    return [torch.cat(pair, -2) for pair in zip(old, new, strict=True)] if new else old


def _count(key: Any, new: Sequence[Any]) -> int:
    return key.shape[-2] + (new[0].shape[-2] if new else 0)  # type: ignore[no-any-return]


def _are_alike(key: Tensor, value: Tensor, new: Sequence[Tensor]) -> bool:
    return key.shape == value.shape and (not new or new[0].shape == new[1].shape)


def _new_rows(new: Sequence[Operand]) -> dict[str, Operand | int]:
    fields: dict[str, Operand | int] = {}
    for name, operand in zip(("new_key", "new_value"), new, strict=False):
        fields |= _rows(name, name, operand, operand.shape) | {"new_keys": operand.shape[2]}
    return fields


def _rows(
    field: str, prefix: str, operand: Operand, shape: tuple[int, ...], heads: int = 1
) -> dict[str, Operand | int]:
    """An operand, broadcast to `shape` and with contiguous rows, and its other strides."""
    if shape[-1] > 1 and operand.strides_in(shape)[-1] != 1:
        wide = Output((*operand.shape[:-1], shape[-1]), operand.dtype)
        operand = operand.laid_out_as(wide.shape, wide.strides)
    strides = operand.strides_in(shape)[:-1]
    if len(shape) == 3:
        strides = (strides[0] * heads, *strides)
    names = (f"{prefix}_{axis}" for axis in ("batch", "head", "row"))
    return {field: operand, **dict(zip(names, strides, strict=True))}


ATTENTION = Attention()
SPELLED_ATTENTION = SpelledAttention()
