"""The hash of `hashed_linear` in plain torch. csrc/hashed_linear/hash.h is the same for kernels.

Trained weights depend on it, so it must never change. int64 stands in for unsigned integers.
"""

import torch
from torch import Tensor

_LOW_HALF = 2**32 - 1


def as_signed(bits: int) -> int:
    """The int64 that has the same lowest 64 bits."""
    return (bits + 2**63) % 2**64 - 2**63


_GOLDEN = as_signed(0x9E3779B97F4A7C15)


def _fold(x: Tensor, shift: int) -> Tensor:
    return x ^ ((x >> shift) & (2 ** (64 - shift) - 1))


def _mix64(x: Tensor) -> Tensor:
    x = _fold(x, 30) * as_signed(0xBF58476D1CE4E5B9)
    x = _fold(x, 27) * as_signed(0x94D049BB133111EB)
    return _fold(x, 31)


def _mix32(x: Tensor) -> Tensor:
    """In place, as x is as large as the part of the matrix that is in use."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x.bitwise_xor_(x >> shift).mul_(factor).bitwise_and_(_LOW_HALF)
    return x.bitwise_xor_(x >> 16)


def locate(
    keys: Tensor, terms: int, outputs: int, buckets: int, seed: int
) -> tuple[Tensor, Tensor]:
    """The bucket of each (key, term, output), and whether its sign is minus."""
    keys = keys.long()
    of_key = _mix64(_mix64(keys.new_full((), seed) + _GOLDEN) ^ keys)
    term_numbers = torch.arange(1, terms + 1, device=keys.device)
    bits = _mix64(of_key[:, None] + term_numbers * _GOLDEN)[:, :, None]
    start, step = bits & _LOW_HALF, ((bits >> 32) & _LOW_HALF) | 1
    counters = torch.arange(outputs, device=keys.device) * step
    hashes = _mix32(counters.add_(start).bitwise_and_(_LOW_HALF))
    is_minus = (hashes & 1).bool()
    return hashes.mul_(buckets).bitwise_right_shift_(32), is_minus
