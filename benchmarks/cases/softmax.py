"""Softmax over rows, alone and as the cross-entropy loss."""

import torch
import torch.nn.functional as F

from ..workload import Workload

SOFTMAX = Workload(
    name="softmax",
    needs=("softmax",),
    inputs=lambda make, rows, width: {"x": make.normal(rows, width)},
    eager=lambda x: torch.softmax(x, -1),
    fused=lambda ops, x, out=None: ops.softmax(x, -1, out=out),
    flops_per_element=5,
    onnx={"onnxruntime": "result = Softmax(x)"},
)

CROSS_ENTROPY = Workload(
    name="cross_entropy",
    needs=("cross_entropy",),
    inputs=lambda make, rows, classes: {
        # Spread out, or in bfloat16 the loss would be that of any other values.
        "x": make.normal(rows, classes, std=3),
        "target": make.labels(rows, classes),
    },
    eager=lambda x, target: F.cross_entropy(x, target),
    fused=lambda ops, x, target, out=None: ops.cross_entropy(x, target, out=out),
    flops_per_element=4,
    onnx={"onnxruntime": "result = SoftmaxCrossEntropyLoss(x, target)"},
)

CASES = [*SOFTMAX.sweep(), *CROSS_ENTROPY.sweep()]
