"""A binary op with an activation: a broadcast row, equal shapes, and the gate of a decoder."""

import torch
import torch.nn.functional as F

from ..case import Mode
from ..inputs import Inputs
from ..workload import Workload

# The shapes and dtypes that Paddle published for its fused tanh(x + y), in its pull request 33480.
_PADDLE_SHAPES = ((10240, 5120), (10240, 512), (4096, 512))
_PADDLE_DTYPES = ("float32", "float16")


def _two_matrices(make: Inputs, rows: int, width: int) -> dict[str, torch.Tensor]:
    return {"a": make.normal(rows, width), "b": make.normal(rows, width)}


ADD_TANH = Workload(
    name="add_tanh",
    needs=("elementwise",),
    inputs=lambda make, rows, width: {"x": make.normal(rows, width), "bias": make.normal(width)},
    eager=lambda x, bias: torch.tanh(x + bias),
    fused=lambda ops, x, bias, out=None: ops.elementwise(x, bias, ("add", "tanh"), out=out),
    flops_per_element=2,
    onnx={"onnxruntime": "sum = Add(x, bias) result = Tanh(sum)"},
)

ADD_RELU = Workload(
    name="add_relu",
    needs=("elementwise",),
    inputs=_two_matrices,
    eager=lambda a, b: torch.relu(a + b),
    fused=lambda ops, a, b, out=None: ops.elementwise(a, b, ("add", "relu"), out=out),
    flops_per_element=2,
    tuned=lambda a, b: (a + b).relu_(),
    onnx={"onnxruntime": "sum = Add(a, b) result = Relu(sum)"},
)

SILU_MUL = Workload(
    name="silu_mul",
    needs=("silu_mul",),
    inputs=_two_matrices,
    eager=lambda a, b: F.silu(a) * b,
    fused=lambda ops, a, b, out=None: ops.silu_mul(a, b, out=out),
    flops_per_element=5,
    # The session's optimiser makes one op of the first two.
    onnx={"onnxruntime": "sigmoid = Sigmoid(a) silu = Mul(a, sigmoid) result = Mul(silu, b)"},
)

CASES = [
    *ADD_TANH.sweep(),
    *ADD_RELU.sweep(),
    *SILU_MUL.sweep(),
    *ADD_TANH.cases("paddle", _PADDLE_SHAPES, _PADDLE_DTYPES),
    *ADD_TANH.cases("paddle", _PADDLE_SHAPES, _PADDLE_DTYPES, Mode.BACKWARD),
]
