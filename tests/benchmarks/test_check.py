import math

import pytest
import torch

from fused.benchmarks.check import TOLERANCE, WrongOutputError, check_outputs

# Longer than one piece of the comparison, so that the last element lies in another.
EXPECTED = torch.linspace(-3, 3, 70_001, dtype=torch.float64)


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_rounding_passes(dtype):
    check_outputs([EXPECTED.to(getattr(torch, dtype))], [EXPECTED], dtype)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("wrong", [math.nan, math.inf, 0.0])
@pytest.mark.parametrize("at", [0, 70_000])
def test_one_wrong_element_fails(dtype, wrong, at):
    actual = EXPECTED.to(getattr(torch, dtype))
    actual[at] = wrong
    with pytest.raises(WrongOutputError, match=f"at element {at},"):
        check_outputs([actual], [EXPECTED], dtype)


def test_nan_fails_even_where_it_is_expected():
    nan = torch.tensor([math.nan])
    with pytest.raises(WrongOutputError):
        check_outputs([nan], [nan.double()], "float32")


def test_tiny_outputs_get_no_free_pass():
    with pytest.raises(WrongOutputError):
        check_outputs([torch.zeros(70_001)], [EXPECTED * 1e-9], "float32")


def test_the_tanh_gelu_does_not_pass_for_the_exact_one():
    gelu = torch.nn.functional.gelu
    with pytest.raises(WrongOutputError):
        check_outputs([gelu(EXPECTED.float(), approximate="tanh")], [gelu(EXPECTED)], "float32")


@pytest.mark.parametrize("actual", [[], [EXPECTED], [EXPECTED.float()[None]]])
def test_a_wrong_count_dtype_or_shape_fails(actual):
    with pytest.raises(WrongOutputError, match="expected"):
        check_outputs(actual, [EXPECTED], "float32")
