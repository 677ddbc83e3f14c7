"""Layer norm and RMS norm: alone, after a residual add, and after a linear layer."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from ..inputs import Inputs
from ..workload import BERT_WIDTH, Workload

# Also the default of ONNX's own norms.
EPS = 1e-5
_WITH_EPS = f"<epsilon={EPS:f}>"


def _norm_inputs(*activations: str, bias: bool) -> Callable[..., dict[str, torch.Tensor]]:
    def inputs(make: Inputs, rows: int, width: int) -> dict[str, torch.Tensor]:
        tensors = {name: make.normal(rows, width, mean=0.5) for name in activations}
        tensors["weight"] = make.gain(width)
        return {**tensors, "bias": make.normal(width)} if bias else tensors

    return inputs


LAYER_NORM = Workload(
    name="layer_norm",
    needs=("layer_norm",),
    inputs=_norm_inputs("x", bias=True),
    eager=lambda x, w, b: F.layer_norm(x, w.shape, w, b, EPS),
    fused=lambda ops, x, w, b, out=None: ops.layer_norm(x, w.shape, w, b, EPS, out=out),
    flops_per_element=7,
    onnx={"onnxruntime": "result = LayerNormalization(x, weight, bias)"},
)

ADD_LAYER_NORM = Workload(
    name="add_layer_norm",
    needs=("add_layer_norm",),
    inputs=_norm_inputs("x", "residual", bias=True),
    eager=lambda x, r, w, b: F.layer_norm(x + r, w.shape, w, b, EPS),
    fused=lambda ops, x, r, w, b, out=None: ops.add_layer_norm(x, r, w.shape, w, b, EPS, out=out),
    flops_per_element=8,
    onnx={
        "onnxruntime": f"result = com.microsoft.SkipLayerNormalization{_WITH_EPS}"
        "(x, residual, weight, bias)",
        "onnxruntime unfused": "s = Add(x, residual) result = LayerNormalization(s, weight, bias)",
    },
)

RMS_NORM = Workload(
    name="rms_norm",
    needs=("rms_norm",),
    inputs=_norm_inputs("x", bias=False),
    eager=lambda x, w: F.rms_norm(x, w.shape, w, EPS),
    fused=lambda ops, x, w, out=None: ops.rms_norm(x, w.shape, w, EPS, out=out),
    flops_per_element=4,
    onnx={"onnxruntime": f"result = SimplifiedLayerNormalization{_WITH_EPS}(x, weight)"},
)

ADD_RMS_NORM = Workload(
    name="add_rms_norm",
    needs=("add_rms_norm",),
    inputs=_norm_inputs("x", "residual", bias=False),
    eager=lambda x, r, w: F.rms_norm(x + r, w.shape, w, EPS),
    fused=lambda ops, x, r, w, out=None: ops.add_rms_norm(x, r, w.shape, w, EPS, out=out),
    flops_per_element=5,
    onnx={
        "onnxruntime": f"result = com.microsoft.SkipSimplifiedLayerNormalization{_WITH_EPS}"
        "(x, residual, weight)",
        "onnxruntime unfused": "s = Add(x, residual) result = RMSNormalization(s, weight)",
    },
)

_ONNX_LINEAR = "transposed = Transpose(linear_weight) product = MatMul(x, transposed)"

# Its shape is rows x input width x output width.
LINEAR_ADD_LAYER_NORM = Workload(
    name="linear_add_layer_norm",
    needs=("linear_add_layer_norm",),
    inputs=lambda make, rows, inner, width: {
        "x": make.normal(rows, inner),
        "linear_weight": make.matrix(width, inner),
        "linear_bias": make.normal(width),
        **_norm_inputs("residual", bias=True)(make, rows, width),
    },
    eager=lambda x, lw, lb, r, w, b: F.layer_norm(F.linear(x, lw, lb) + r, w.shape, w, b, EPS),
    fused=lambda ops, x, lw, lb, r, w, b, out=None: ops.linear_add_layer_norm(
        x, lw, lb, r, w, b, EPS, out=out
    ),
    flops_per_element=2,
    onnx={
        "onnxruntime": f"{_ONNX_LINEAR} result = com.microsoft.SkipLayerNormalization{_WITH_EPS}"
        "(product, residual, weight, bias, linear_bias)"
    },
)

CASES = [
    *LAYER_NORM.headline(BERT_WIDTH),
    *ADD_LAYER_NORM.headline(BERT_WIDTH),
    *LAYER_NORM.sweep(),
    *ADD_LAYER_NORM.sweep(),
    *RMS_NORM.sweep(),
    *ADD_RMS_NORM.sweep(),
    *LINEAR_ADD_LAYER_NORM.sweep(
        lambda rows, width: (rows, min(width, BERT_WIDTH), width), floor=False
    ),
]
