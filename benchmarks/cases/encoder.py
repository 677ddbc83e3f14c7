"""One whole BERT-base encoder block. Matrix products take most of its time."""

from collections.abc import Sequence
from types import ModuleType

import torch.nn.functional as F
from torch import Tensor

from ..inputs import Inputs
from ..workload import BERT_INNER_WIDTH, BERT_WIDTH, Workload

_HEADS = 12
_TOKENS = 128


def _inputs(make: Inputs, tokens: int, width: int) -> dict[str, Tensor]:
    weights = {
        "qkv": make.matrix(3 * width, width),
        "projection": make.matrix(width, width),
        "first_norm": make.gain(width),
        "up": make.matrix(BERT_INNER_WIDTH, width),
        "down": make.matrix(width, BERT_INNER_WIDTH),
        "second_norm": make.gain(width),
    }
    tensors = {"x": make.normal(tokens, width)}
    for layer, weight in weights.items():
        tensors[f"{layer}_weight"] = weight
        tensors[f"{layer}_bias"] = make.normal(len(weight), std=0.1)
    return tensors


def _layers(parameters: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Each layer's weight and bias."""
    return list(zip(parameters[::2], parameters[1::2], strict=True))


def _attend(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    heads = F.linear(x, weight, bias).view(1, len(x), 3, _HEADS, -1).permute(2, 0, 3, 1, 4)
    query, key, value = heads.unbind()
    return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).reshape(x.shape)


def _eager(x: Tensor, *parameters: Tensor) -> Tensor:
    qkv, projection, first_norm, up, down, second_norm = _layers(parameters)
    width = x.shape[-1:]
    x = F.layer_norm(F.linear(_attend(x, *qkv), *projection) + x, width, *first_norm)
    return F.layer_norm(F.linear(F.gelu(F.linear(x, *up)), *down) + x, width, *second_norm)


def _fused(ops: ModuleType, x: Tensor, *parameters: Tensor) -> Tensor:
    qkv, projection, first_norm, (up_weight, up_bias), down, second_norm = _layers(parameters)
    x = ops.linear_add_layer_norm(_attend(x, *qkv), *projection, x, *first_norm)
    inner = ops.gelu(F.linear(x, up_weight), up_bias)
    result: Tensor = ops.linear_add_layer_norm(inner, *down, x, *second_norm)
    return result


ENCODER_BLOCK = Workload(
    name="encoder_block",
    needs=("gelu", "linear_add_layer_norm"),
    inputs=_inputs,
    eager=_eager,
    fused=_fused,
    flops_per_element=2 * (4 * BERT_WIDTH + 2 * BERT_INNER_WIDTH + 2 * _TOKENS),
)

CASES = ENCODER_BLOCK.cases("headline", [(_TOKENS, BERT_WIDTH)])
