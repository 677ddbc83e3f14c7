"""Twenty formulas that published models compute, spelled as such code spells them.

Each has a function that makes its arguments for a number of tokens and a width.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, randn

Arguments = Callable[[int, int], tuple[Any, ...]]
FORMULAS: dict[str, tuple[Callable[..., Any], Arguments]] = {}
_HEAD = 64


def _given(arguments: Arguments) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(formula: Callable[..., Any]) -> Callable[..., Any]:
        FORMULAS[formula.__name__] = formula, arguments
        return formula

    return register


def _channels(count: int) -> Arguments:
    """Audio: a batch of 2, and a positive parameter for each channel."""
    return lambda n, d: (
        randn(2, n // 2, d),
        *(torch.rand(1, n // 2, 1) + 0.5 for _ in range(count)),
    )


def _heads(n: int, d: int) -> Tensor:
    return randn(1, n, d // _HEAD, _HEAD).transpose(1, 2)


@_given(_channels(1))
def snake(x: Tensor, alpha: Tensor) -> Tensor:
    """DAC and SNAC."""
    return x + (alpha + 1e-9).reciprocal() * torch.sin(alpha * x).pow(2)


@_given(_channels(2))
def snake_beta(x: Tensor, log_alpha: Tensor, log_beta: Tensor) -> Tensor:
    """BigVGAN."""
    return x + torch.sin(x * log_alpha.exp()) ** 2 / (log_beta.exp() + 1e-9)


@_given(lambda n, d: (randn(n, d), randn(d)))
def offset_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    """Gemma."""
    scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    return x * scale * (1.0 + weight)


@_given(lambda n, d: (randn(n, d), randn(n, d), randn(d)))
def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    """Mamba 2."""
    gated = x * F.silu(gate)
    return weight * (gated * torch.rsqrt(gated.pow(2).mean(-1, keepdim=True) + 1e-5))


@_given(lambda n, d: (randn(2, n // 2, d), randn(2, d), randn(2, d)))
def modulated_layer_norm(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """DiT."""
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale[:, None]) + shift[:, None]


@_given(lambda n, d: (randn(n, d), torch.rand(1), randn(d), randn(d)))
def dynamic_tanh(x: Tensor, alpha: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Transformers without normalisation."""
    return weight * torch.tanh(alpha * x) + bias


@_given(lambda n, d: (_heads(n, d), torch.rand(d // _HEAD, 1, 1)))
def cosine_query(query: Tensor, log_scale: Tensor) -> Tensor:
    """Swin V2."""
    return F.normalize(query, dim=-1) * log_scale.clamp(max=4.6).exp()


@_given(lambda n, d: (_heads(n, d), randn(1, n, _HEAD), randn(1, n, _HEAD)))
def rotary_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Llama."""
    half = x.shape[-1] // 2
    turned = torch.cat((-x[..., half:], x[..., :half]), dim=-1)
    return x * cos.unsqueeze(1) + turned * sin.unsqueeze(1)


@_given(lambda n, d: (randn(n, d // _HEAD, _HEAD), *randn(2, n, 1, _HEAD // 2)))
def rotary_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """GPT-J."""
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack((even * cos - odd * sin, odd * cos + even * sin), dim=-1).flatten(-2)


@_given(lambda n, d: (randn(n, 2 * d),))
def geglu(x: Tensor) -> Tensor:
    """Stable Diffusion."""
    value, gate = x.chunk(2, dim=-1)
    return value * F.gelu(gate)


@_given(lambda n, d: (3 * randn(n, 2 * d),))
def clamped_swiglu(x: Tensor) -> Tensor:
    """gpt-oss."""
    gate, up = x[..., ::2].clamp(max=7.0), x[..., 1::2].clamp(-7.0, 7.0)
    return (up + 1) * (gate * torch.sigmoid(gate * 1.702))


@_given(lambda n, d: (randn(n, d), randn(n, d), randn(n, d)))
def gated_tanh(x: Tensor, gate: Tensor, condition: Tensor) -> Tensor:
    """WaveNet."""
    return torch.tanh(x + condition) * torch.sigmoid(gate + condition)


@_given(lambda n, d: (randn(n, d), torch.rand(1), torch.rand(1)))
def star_relu(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    """MetaFormer."""
    return scale * F.relu(x) ** 2 + bias


@_given(lambda n, d: (20 * randn(n, d),))
def soft_cap(logits: Tensor) -> Tensor:
    """Gemma 2."""
    return torch.tanh(logits / 30.0) * 30.0


@_given(lambda n, d: (randn(2, n // 2, d), torch.rand(2, 1, d) < 0.1))
def masked_softmax(scores: Tensor, is_padding: Tensor) -> Tensor:
    """BERT."""
    return (scores / 8.0).masked_fill(is_padding, -1e9).softmax(-1)


@_given(lambda n, d: (randn(n, 4 * d), randn(n, d)))
def lstm_cell(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """Tacotron 2."""
    write, forget, update, read = gates.chunk(4, dim=-1)
    cell = forget.sigmoid() * cell + write.sigmoid() * update.tanh()
    return read.sigmoid() * cell.tanh(), cell


@_given(lambda n, d: (randn(n, d), randn(n, d), randn(n, d), torch.rand(d) + 0.1))
def recurrent_gate(x: Tensor, read: Tensor, hold: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
    """Griffin."""
    log_decay = -8.0 * hold.sigmoid() * F.softplus(rate)
    return log_decay.exp(), x * read.sigmoid() * torch.sqrt(1 - torch.exp(2 * log_decay))


@_given(lambda n, d: (randn(n, d),))
def fake_int8(x: Tensor) -> Tensor:
    """BitNet."""
    scale = 127.0 / x.abs().amax(-1, keepdim=True).clamp(min=1e-5)
    return x + ((x * scale).round().clamp(-128, 127) / scale - x).detach()


@_given(lambda n, d: (randn(n, d), torch.rand(n, d) < 0.1))
def focal_loss(logits: Tensor, is_object: Tensor) -> Tensor:
    """RetinaNet."""
    signed = torch.where(is_object, logits, -logits)
    weight = torch.where(is_object, 0.25, 0.75)
    return -(weight * (1 - signed.sigmoid()) ** 2 * F.logsigmoid(signed)).sum(-1)


@_given(lambda n, d: (randn(n, d), randn(n, d)))
def distillation_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """DistilBERT."""
    wanted = F.log_softmax(teacher / 2.0, dim=-1)
    return (wanted.exp() * (wanted - F.log_softmax(student / 2.0, dim=-1))).sum(-1) * 4.0
