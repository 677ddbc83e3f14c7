"""The error bounds of csrc/simd/functions.h, against float64."""

import math

import torch

from tests.formula.test_primitives import side_by_side

# In units in the last place, on a CPU. CUDA's own functions promise 4.
BOUNDS = {"exp": 1.1, "expm1": 2, "log": 1.1, "log1p": 1.5, "sin": 2.5, "cos": 2.5, "erf": 1.5}


def _everywhere(count):
    """Floats of every exponent, moderate ones, and those nearest the zeros of sine and cosine."""
    generator, share = torch.Generator().manual_seed(0), count // 4
    bits = torch.randint(-(2**31), 2**31, (share,), generator=generator, dtype=torch.int32)
    turns = torch.randint(-42000, 42000, (share,), generator=generator).double()
    spread = [torch.randn(share, generator=generator) * scale for scale in (1, 50)]
    return torch.cat([bits.view(torch.float32), (turns * math.pi / 2).float(), *spread])


def _ulps(got, truth):
    rounded = truth.float()
    assert torch.equal(got.isnan(), rounded.isnan())
    last_place = (truth.abs().log2().floor().clamp(-126, 127) - 23).exp2()
    return torch.where((got == rounded) | got.isnan(), 0, (got - truth).abs() / last_place)


def test_error_bounds(anywhere):
    x = _everywhere(anywhere.max_elements).to(anywhere.device)
    exponent = torch.linspace(-20, 20, len(x), device=x.device).roll(len(x) // 3)
    *found, power = side_by_side([*BOUNDS, "pow"])(*[x] * len(BOUNDS), x.abs(), exponent)

    is_cuda = anywhere.name.startswith("cuda")
    for (name, bound), got in zip(BOUNDS.items(), found, strict=True):
        worst = _ulps(got, getattr(torch, name)(x.double())).max()
        assert worst <= (4 if is_cuda else bound), f"{name}: {worst}"
    errors = _ulps(power, x.abs().double() ** exponent.double())
    assert (errors <= (4 if is_cuda else 2 + exponent.abs())).all()
