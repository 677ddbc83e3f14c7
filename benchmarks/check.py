"""The check for tools that do their own timing, such as asv, and for streams of requests.

`fused bench` races a case instead, which the old commits that asv runs cannot do. This catches the
wrong function, a missed tail or a NaN. The tests of the ops hold the tight error bounds.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fused.errors import FusedError

from .case import CONTROL, Case, installed_ops
from .inputs import Inputs

TOLERANCE = {"float32": 1e-4, "bfloat16": 6e-2, "float16": 1e-2}
# A peer that trades some accuracy for speed still gets to race.
PEER_TOLERANCE = {**TOLERANCE, "float32": 1e-3}
# Compared a piece at a time, so that temporaries stay in cache.
_PIECE = 1 << 16


class WrongOutputError(FusedError):
    pass


def checked_call(case: Case, name: str, device: torch.device) -> Callable[[], object]:
    """One implementation's call, after one run of it. An op that would fall back raises instead."""
    prepared = case.prepare(case, device)
    with installed_ops().require_kernels():
        side = prepared.implementations[case.baseline if name == CONTROL else name]()
        call, expected = side.call, prepared.expected
        if prepared.backward:
            leaves = [each for each in prepared.arguments if each.requires_grad]
            upstream = Inputs(case.dtype, device).normal(*expected()[0].shape)
            call = _with_gradients(call, leaves, upstream)
            expected = _with_gradients(lambda: prepared.expected()[0], leaves, upstream)
        with side.turn():
            result = call()
    if side.outputs:
        check_outputs(side.outputs(result), expected(), case.dtype)
    return call


def _with_gradients(
    forward: Callable[[], torch.Tensor], leaves: Sequence[torch.Tensor], upstream: torch.Tensor
) -> Callable[[], Any]:
    def forward_and_backward() -> tuple[torch.Tensor, ...]:
        result = forward()
        return result, *torch.autograd.grad(result, leaves, upstream)

    return forward_and_backward


def check_outputs(
    actual: Sequence[torch.Tensor],
    expected: Sequence[torch.Tensor],
    dtype: str,
    tolerance: Mapping[str, float] = TOLERANCE,
) -> None:
    """Raise unless each element is within the tolerance of its own size plus a typical one's."""
    if len(actual) != len(expected):
        raise WrongOutputError(f"{len(actual)} outputs, expected {len(expected)}")
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if got.shape != wanted.shape or got.dtype != getattr(torch, dtype):
            raise WrongOutputError(
                f"output {index} is {got.dtype} {list(got.shape)}, "
                f"expected torch.{dtype} {list(wanted.shape)}"
            )
        _check_values(index, got.detach().flatten(), wanted.detach().flatten(), tolerance[dtype])


def distance(actual: Sequence[torch.Tensor], exact: Sequence[torch.Tensor]) -> float:
    """The least tolerance with which `check_outputs` would accept them."""
    return max(
        ((got - wanted).abs() / (wanted.abs() + wanted.square().mean().sqrt())).max().item()
        for got, wanted in zip(actual, exact, strict=True)
    )


def _check_values(index: int, got: torch.Tensor, wanted: torch.Tensor, tolerance: float) -> None:
    typical = torch.linalg.vector_norm(wanted).item() / max(wanted.numel(), 1) ** 0.5
    limits = torch.finfo(got.dtype)
    slack = tolerance * typical + limits.smallest_normal * limits.eps
    for start in range(0, wanted.numel(), _PIECE):
        exact = wanted[start : start + _PIECE]
        error = (got[start : start + _PIECE].to(exact) - exact).abs_()
        # Asks what is close, not what is far: every comparison with NaN is false.
        close = error <= exact.abs().mul_(tolerance).add_(slack)
        if not close.all():
            at = start + int(close.logical_not().nonzero()[0])
            raise WrongOutputError(
                f"output {index} has {got[at].item():.7g} at element {at}, "
                f"expected {wanted[at].item():.7g}"
            )
