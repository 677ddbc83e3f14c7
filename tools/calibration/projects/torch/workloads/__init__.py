"""Six kinds of work in torch, from about 0.3 ms to 3 ms a call.

A call repeats one step 100 times, and a planted commit raises that count in steps.json.
"""

import functools
import itertools
import json
from pathlib import Path

import torch
from torch.nn import functional

STEPS = json.loads(Path(__file__).with_name("steps.json").read_text())


def dispatch():
    x = torch.randn(16)
    return lambda: x * 2 + x


def linear():
    layer, x = torch.nn.Linear(128, 128), torch.randn(32, 128)
    return lambda: layer(x)


def normalise():
    x = torch.randn(32, 512)
    return lambda: functional.layer_norm(x, (512,))


def attend():
    x = torch.randn(1, 4, 32, 32)
    return lambda: functional.scaled_dot_product_attention(x, x, x)


def differentiate():
    x = torch.randn(256, requires_grad=True)
    return lambda: x.tanh().sum().backward()


def stream():
    """Sums its way round 32 MiB, so it competes with a neighbour for memory bandwidth."""
    chunks = itertools.cycle(torch.ones(2**23).split(2**16))
    return lambda: next(chunks).sum()


@functools.cache
def _step(case):
    return globals()[case]()


def run(case):
    step = _step(case)
    for _ in range(STEPS[case]):
        step()
