import torch

from tests.ops.example import Example


def layer_norm(weight, bias, dtype=None):
    def args(make, r, w):
        parameters = [make.parameter(w, dtype=dtype) if used else None for used in (weight, bias)]
        return make(r, w), (w,), *parameters, 1e-5

    return args


def add_layer_norm(input_bias=False, relu=False):
    def args(make, r, w):
        x, *rest = layer_norm(True, True)(make, r, w)
        return x, make(r, w), *rest, make.parameter(w) if input_bias else None, relu

    return args


def broadcast_residual(make, r, w):
    return make(2, r, w), make(2, 1, w), (w,), None, None, 1e-3, None, False


def two_axes(make, r, w):
    return make(r, 3, w), (3, w), make.parameter(3, w), make.parameter(3, w), 1e-3


def add_rms_norm(make, r, w):
    return make(r, w), make(r, w), (w,), make.parameter(w), 1e-6


def linear(relu):
    def args(make, r, w):
        layer = make.place(make.normal(w, 4) / 4), make.parameter(w)
        return make(r, 4), *layer, make(r, w), make.parameter(w), make.parameter(w), 1e-5, relu

    return args


EXAMPLES = [
    Example("layer_norm", "affine", layer_norm(True, True)),
    Example("layer_norm", "plain", layer_norm(False, False), variant=True),
    Example("layer_norm", "weight_only", layer_norm(True, False), variant=True),
    Example("layer_norm", "bias_only", layer_norm(False, True), variant=True),
    Example("layer_norm", "two_axes", two_axes),
    Example("add_layer_norm", "affine", add_layer_norm()),
    Example("add_layer_norm", "bias_relu", add_layer_norm(input_bias=True, relu=True)),
    Example("add_layer_norm", "broadcast_residual", broadcast_residual, copies=True),
    Example("add_layer_norm_with_sum", "input_bias", add_layer_norm(input_bias=True)),
    Example("rms_norm", "weight", lambda make, r, w: (make(r, w), (w,), make.parameter(w), 1e-6)),
    Example("rms_norm", "plain", lambda make, r, w: (make(r, w), (w,), None, 1e-3), variant=True),
    Example("add_rms_norm", "weight", add_rms_norm),
    Example("add_rms_norm_with_sum", "weight", add_rms_norm),
    Example("linear_add_layer_norm", "plain", linear(relu=False)),
    Example("linear_add_layer_norm_with_sum", "relu", linear(relu=True)),
]
FLOAT32_PARAMETERS = layer_norm(True, True, torch.float32)
