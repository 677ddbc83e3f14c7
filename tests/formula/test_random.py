"""Random formulas on every backend. FUSED_FORMULA_SEEDS=0:200 tries more than the suite does."""

import math
import os

import pytest
import torch

import fused
from tests.formula.judge import assert_right, run
from tests.formula.random_formulas import random_formula
from tests.ops.backends import is_routine
from tests.ops.oracle import assert_identical

SEEDS = range(*map(int, os.environ.get("FUSED_FORMULA_SEEDS", "0:3").split(":")))
TIES = [-2.0, -1.0, 0.0, 0.0, 1.0, 2.0]


def _formula(target, seed, exact=False):
    """Each target has its own formulas, so that together they cover more."""
    formula = random_formula(1000 * sum(target.name.encode()) + seed, exact)
    print(formula.source, formula.shapes)
    return formula


@pytest.mark.parametrize("seed", SEEDS)
def test_values_and_gradients(anywhere, seed, threads):
    formula = _formula(anywhere, seed)
    dtype = torch.float32 if seed % 3 < 2 else (torch.bfloat16, torch.float16)[seed // 3 % 2]
    args, kernel = formula.arguments(dtype, device=anywhere.device), fused.kernel(formula.function)
    first = assert_right(formula.function, *args, kernel=kernel)

    threads(2)
    with fused.ops.parallel_threshold(0):
        assert_identical(first, run(kernel, args)[0])
    if is_routine(anywhere, torch.float32):  # The third call has every shortcut.
        assert_identical(first, run(kernel, args)[0])


@pytest.mark.parametrize("seed", SEEDS[:: 2 if len(SEEDS) > 3 else 3])
def test_ties_nan_and_infinity_are_as_in_torch(anywhere, seed):
    formula = _formula(anywhere, seed + 500, exact=True)
    kernel = fused.kernel(formula.function)

    args = formula.arguments(values=TIES, device=anywhere.device)
    expected, grads = run(formula.function, args)
    for got, wanted in zip(run(kernel, args, grads)[0], expected, strict=True):
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-5 * (1 + wanted.abs().max()))

    specials = [*TIES * 20, math.nan, math.inf, -math.inf]
    args = formula.arguments(values=specials, device=anywhere.device)
    torch.testing.assert_close(kernel(*args), formula.function(*args), equal_nan=True)
