"""GELU, alone and after a bias."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F

from ..workload import BERT_INNER_WIDTH, Workload


def _nine_ops(x: torch.Tensor) -> torch.Tensor:
    """The tanh form as PyText spelled it: six multiplies, two adds and a tanh."""
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))


GELU_TANH = Workload(
    name="gelu_tanh",
    needs=("gelu",),
    inputs=lambda make, rows, width: {"x": make.normal(rows, width)},
    eager=lambda x: F.gelu(x, approximate="tanh"),
    fused=lambda ops, x, out=None: ops.gelu(x, approximate="tanh", out=out),
    flops_per_element=9,
    onnx={"onnxruntime": 'result = Gelu<approximate="tanh">(x)'},
)

NINE_OP_GELU = replace(GELU_TANH, name="nine_op_gelu", eager=_nine_ops, tuned=GELU_TANH.eager)

BIAS_GELU = Workload(
    name="bias_gelu",
    needs=("gelu",),
    inputs=lambda make, rows, width: {"x": make.normal(rows, width), "bias": make.normal(width)},
    eager=lambda x, bias: F.gelu(x + bias),
    fused=lambda ops, x, bias, out=None: ops.gelu(x, bias, out=out),
    flops_per_element=6,
    onnx={"onnxruntime": "result = com.microsoft.BiasGelu(x, bias)"},
)

CASES = [
    *NINE_OP_GELU.headline(BERT_INNER_WIDTH),
    *BIAS_GELU.headline(BERT_INNER_WIDTH),
    *BIAS_GELU.sweep(),
    *GELU_TANH.sweep(),
]
