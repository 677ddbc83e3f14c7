"""A user's model and kernels, for the tests of `replace`."""

import torch
import torch.nn.functional as F
from torch import nn


def rms(x, weight, eps):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


OP_CALLS = []


@torch.library.custom_op("own::rms", mutates_args=())
def rms_op(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    OP_CALLS.append(x.shape)
    return rms(x, weight, eps)


rms_op.register_fake(lambda x, weight, eps: torch.empty_like(x))


class Counted:
    def __init__(self, function):
        self.function, self.calls = function, []

    def __call__(self, *args, **kwargs):
        self.calls.append(args)
        return self.function(*args, **kwargs)


class Norm(nn.Module):
    """As Llama's is written."""

    def __init__(self, width, eps):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.randn(width)), eps

    def forward(self, x):
        dtype, x = x.dtype, x.to(torch.float32)
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)
        return self.weight * x.to(dtype)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = Norm(16, 1e-5), Norm(16, 0.25)
        self.gate, self.up, self.down = nn.Linear(16, 32), nn.Linear(16, 32), nn.Linear(32, 16)
        self.eval()

    def forward(self, x):
        h = self.first(x)
        return self.last(x + self.down(F.silu(self.gate(h)) * self.up(h)))
