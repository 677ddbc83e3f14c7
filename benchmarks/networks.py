"""Models for the graph cases, written as users write them, with nothing from `fused`."""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Weights = Mapping[str, Tensor]

# Ops in one of `chain`'s blocks.
BLOCK_NODES = 25
_LEARNING_RATE, _MOMENTUM, _WEIGHT_DECAY = 0.1, 0.9, 1e-4


class PyTextGelu(nn.Module):
    """The tanh form in 9 ops, as PyText spelled it."""

    def forward(self, x: Tensor) -> Tensor:
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))


class _ChainBlock(nn.Module):
    """Hand-written throughout, so that nearly every op is part of some match."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, width), nn.Linear(width, width)
        self.gelu = PyTextGelu()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        h = x + self.down(self.gelu(self.up(x)))
        centred = h - h.mean(-1, keepdim=True)
        variance = centred.pow(2).mean(-1, keepdim=True)
        h = centred / torch.sqrt(variance + 1e-5) * self.weight + self.bias
        result: Tensor = torch.tanh(h + x) + 0.5 * h
        return result


def chain(nodes: int, width: int = 16) -> nn.Module:
    """A model that captures to about this many nodes."""
    return nn.Sequential(*(_ChainBlock(width) for _ in range(nodes // BLOCK_NODES))).eval()


class _EncoderLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*heads.unbind()).transpose(1, 2).flatten(2)
        x = self.first_norm(x + self.projection(attended))
        result: Tensor = self.second_norm(x + self.down(F.gelu(self.up(x))))
        return result


class Tagger(nn.Module):
    """A small encoder that labels each token, and returns its loss."""

    def __init__(self, width: int, classes: int, layers: int = 2, heads: int = 4) -> None:
        super().__init__()
        self.embedding = nn.Embedding(classes, width)
        self.layers = nn.Sequential(*(_EncoderLayer(width, heads) for _ in range(layers)))
        self.head = nn.Linear(width, classes)

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        logits = self.head(self.layers(self.embedding(tokens)))
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def _normed_convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs, track_running_stats=False))


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _normed_convolution(inputs, width, 1),
            nn.ReLU(),
            _normed_convolution(width, width, 3, stride),
            nn.ReLU(),
            _normed_convolution(width, 4 * width, 1),
        )
        same = inputs == 4 * width
        self.shortcut = nn.Identity() if same else _normed_convolution(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.body(x) + self.shortcut(x))


def resnet50() -> nn.Module:
    layers = [_normed_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    channels = 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            layers.append(_Bottleneck(channels, width, 2 if block == 0 and width > 64 else 1))
            channels = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


def data_parallel_step(
    model: nn.Module,
    weights: Sequence[Weights],
    momenta: Sequence[Weights],
    images: Tensor,
    labels: Tensor,
) -> list[Tensor]:
    """Each replica's loss and gradients, their mean, and Nesterov SGD with weight decay.

    Replica i trains on images[i], and updates weights[i] and momenta[i] in place.
    """
    losses, gradients = [], []
    for replica, own in enumerate(weights):
        logits = torch.func.functional_call(model, dict(own), images[replica])
        losses.append(F.cross_entropy(logits, labels[replica]))
        gradients.append(torch.autograd.grad(losses[-1], list(own.values())))
    with torch.no_grad():
        for name, shares in zip(weights[0], zip(*gradients, strict=True), strict=True):
            mean = sum(shares[1:], start=shares[0]) / len(shares)
            for own, momentum in zip(weights, momenta, strict=True):
                gradient = mean + _WEIGHT_DECAY * own[name]
                momentum[name].mul_(_MOMENTUM).add_(gradient)
                own[name].sub_(_LEARNING_RATE * (gradient + _MOMENTUM * momentum[name]))
    return [loss.detach() for loss in losses]
