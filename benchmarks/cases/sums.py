"""Sums of a whole tensor."""

import torch

from ..inputs import Inputs
from ..workload import Workload


def _small_values(make: Inputs, *shape: int) -> dict[str, torch.Tensor]:
    """Small enough that the largest sum fits float16, and off zero so that it does not cancel."""
    return {"x": make.normal(*shape, mean=0.001, std=0.02)}


SUM = Workload(
    name="sum",
    needs=("sum",),
    inputs=_small_values,
    eager=lambda x: x.sum(),
    fused=lambda ops, x, out=None: ops.sum(x, out=out),
    flops_per_element=1,
    onnx={"onnxruntime": "result = ReduceSum<keepdims=0>(x)"},
)

SUM_SQUARES = Workload(
    name="sum_squares",
    needs=("sum_squares",),
    inputs=_small_values,
    eager=lambda x: (x * x).sum(),
    fused=lambda ops, x, out=None: ops.sum_squares(x, out=out),
    flops_per_element=2,
    tuned=lambda x: torch.dot(flat := x.view(-1), flat),
    onnx={"onnxruntime": "result = ReduceSumSquare<keepdims=0>(x)"},
)

CASES = [*SUM.sweep(), *SUM_SQUARES.sweep()]
