"""Pooling of (batch, channels, length) and (batch, channels, height, width)."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fused.launch.layout import Operand, Output
from fused.launch.plan import Fields
from fused.runtime.kernels.channels_last import ChannelsLastOp, channels_last, without_gaps
from fused.runtime.kernels.windows import Pair, positions, window_fields

# In the order of Pooling in csrc/pool/args.h.
POOLINGS = ("largest", "mean", "padded_mean", "adaptive_mean")
Sizes = Sequence[int]  # one for each pooled axis


def _pair(sizes: Sizes, missing: int = 1) -> Pair:
    return (missing, *sizes)[-2:]


def _fields(out: Operand, x: Operand, pooling: str, result: Sizes, *window: Sizes) -> Fields:
    shape = (x.shape[0], *_pair(x.shape[2:]), x.shape[1])
    sizes = window_fields(shape, _pair(result), *map(_pair, window))
    return {**sizes, "x": without_gaps(x), "out": out, "pooling": POOLINGS.index(pooling)}


class Pool(ChannelsLastOp):
    name = "pool"

    def reference(
        self,
        x: Tensor,
        pooling: str,
        size: Sizes,
        step: Sizes,
        dilation: Sizes,
        padding: Sizes,
        ceil: bool,
    ) -> Tensor:
        largest: Any = F.max_pool1d if x.dim() == 3 else F.max_pool2d
        mean: Any = F.avg_pool1d if x.dim() == 3 else F.avg_pool2d
        result: Tensor = (
            largest(x, size, step, padding, dilation, ceil)
            if pooling == "largest"
            else mean(x, size, step, padding, ceil, pooling == "padded_mean")
        )
        return result

    def check(self, x: Tensor, *rest: Any) -> None:
        if any(size < 1 for size in self.outputs(x, *rest)[0].shape[2:]):
            raise self.error(f"a window of {rest[1]} does not fit an input of {tuple(x.shape)}")

    def outputs(self, x: Tensor, *rest: Any) -> list[Output]:
        _, size, step, dilation, padding, ceil = rest
        axes = list(zip(x.shape[2:], padding, step, strict=True))
        extent = [room + 2 * margin + (stride - 1) * ceil for room, margin, stride in axes]
        result = positions(extent, size, step, dilation)
        for axis, (room, margin, stride) in enumerate(axes):
            if ceil and (result[axis] - 1) * stride >= room + margin:  # It starts past the input.
                result[axis] -= 1
        return [channels_last((*x.shape[:2], *result))]

    def fields(self, out: Operand, x: Operand, pooling: str, *rest: Any) -> Fields:
        *window, padding, _ = rest
        top, left = _pair(padding, 0)
        return {**_fields(out, x, pooling, out.shape[2:], *window), "top": top, "left": left}


class AdaptiveMean(ChannelsLastOp):
    """Pools to the sizes in `result`. With none, it is the mean of each whole channel."""

    name = "pool"

    def reference(self, x: Tensor, result: Sizes) -> Tensor:
        if not result:
            return x.mean(tuple(range(2, x.dim())))
        pool: Any = F.adaptive_avg_pool1d if x.dim() == 3 else F.adaptive_avg_pool2d
        pooled: Tensor = pool(x, result)
        return pooled

    def outputs(self, x: Tensor, result: Sizes) -> list[Output]:
        return [channels_last((*x.shape[:2], *result))]

    def fields(self, out: Operand, x: Operand, result: Sizes) -> Fields:
        return _fields(out, x, "adaptive_mean", result or [1], [1], [1], [1])


POOL = Pool()
ADAPTIVE_MEAN = AdaptiveMean()
