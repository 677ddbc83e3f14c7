"""Challengers that are right must not be said to differ, and must be measured fairly."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fused
from fused.checking import arrays
from tests.ops.example import LAYOUTS
from tools.race_check import DTYPES, FORMULAS, op_races

OPS = op_races()


@pytest.fixture(autouse=True)
def _seeded(untimed, threads):
    threads(1)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def assert_agrees(table):
    assert [(row.name, row.note) for row in table.rows if row.check != "agrees"] == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", OPS)
def test_our_ops_agree(name):
    options = {"shapes": [(9, 64)], "backward": True, "hard_values": False}
    assert_agrees(OPS[name](dtypes=DTYPES[:2], **options))


@pytest.mark.parametrize("formula", FORMULAS.values(), ids=FORMULAS)
def test_rounding_once_agrees_with_rounding_at_every_step(formula):
    def once(*arguments):
        return formula(*(each.double() for each in arguments)).to(arguments[0].dtype)

    def inputs(shape):
        return torch.randn(shape), torch.randn(shape), torch.randn(shape[-1])

    options = {"shapes": [(8, 64)], "dtypes": DTYPES, "backward": True, "hard_values": False}
    assert_agrees(fused.race(formula, once, inputs=inputs, **options))


def test_a_few_more_roundings_than_the_base_agree():
    options = {"shapes": [(64, 512)], "dtypes": DTYPES, "backward": True}
    assert_agrees(fused.race(F.silu, lambda x: x * x.sigmoid(), **options))


def test_a_gradient_that_is_zero_but_for_rounding_agrees():
    keys = nn.Linear(32, 32)

    def attend(x, keys):
        return (x @ keys(x).T / 6).softmax(-1) @ x

    wide = copy.deepcopy(keys)
    mine = lambda x: attend(x.flip(0), wide).flip(0)  # noqa: E731
    assert_agrees(fused.race(lambda x: attend(x, keys), mine, shapes=[(16, 32)], backward=True))


def test_a_tie_may_fall_either_way():
    x = torch.tensor([[1.0, 1.0, 0.0], [0.0, 2.0, 1.0]])
    table = fused.race(
        lambda x: x.argmax(-1), lambda x: 2 - x.flip(-1).argmax(-1), inputs=lambda: x
    )
    assert table.rows[0].check != "differs"


def test_values_that_we_derive_never_make_a_right_kernel_differ():
    x = torch.randn(8, 8)
    square, unit = x @ x.T + torch.eye(8), F.normalize(x)
    factor = torch.linalg.cholesky
    assert_agrees(fused.race(factor, lambda a: factor(a, upper=True).T, inputs=lambda: square))
    # One relies on rows of unit length, and the other reads a second form of the same data.
    cosines = lambda u: F.normalize(u) @ F.normalize(u).T  # noqa: E731
    tables = [
        fused.race(cosines, lambda u: u @ u.T, inputs=lambda: unit),
        fused.race(lambda a, b: a + 1, lambda a, b: b.T + 1, inputs=lambda: (x, x.T.clone())),
    ]
    assert [table.rows[0].check for table in tables] == ["not checked"] * 2


def test_a_weight_that_inputs_keeps_may_be_packed_once():
    weight = torch.randn(8, 8)
    packed = weight.T.contiguous()
    inputs = lambda shape: (torch.randn(shape), weight)  # noqa: E731
    assert_agrees(fused.race(F.linear, lambda x, _: x @ packed, shapes=[(4, 8)], inputs=inputs))


def test_equal_training_steps_have_equal_peaks():
    model = nn.Linear(64, 64)

    def step(x):
        model.zero_grad()
        model(x).sum().backward()

    (row,) = fused.race(step, step, shapes=[(4, 64)], check=False).rows
    assert row.base.memory == row.head.memory


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_copy_keeps_strides_and_alignment(layout):
    tensor = layout(torch.randn(5, 7))
    for array in (tensor, tensor.numpy(), tensor.numpy()[::-1], nn.Parameter(tensor)):
        twin = arrays.copy_of(array)
        assert (type(twin), arrays.layout_of(twin)) == (type(array), arrays.layout_of(array))
        mine, theirs = (
            each.detach().numpy() if torch.is_tensor(each) else each for each in (twin, array)
        )
        assert np.array_equal(mine, theirs)
        assert not np.shares_memory(mine, theirs)
        assert mine.ctypes.data % 64 == theirs.ctypes.data % 64
