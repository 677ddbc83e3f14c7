"""Who answers, the graph or the model, with the clock's verdict supplied."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.testing import assert_close

import fused
from fused.graph.following import preference
from fused.launch import shortcut

LOSES, WINS, TIES = [1.5] * 7, [0.5] * 7, [0.9, 0.95, 1.02, 1.02, 1.02, 1.05, 1.1]


@pytest.fixture(autouse=True)
def _the_graph_answers():
    """Not here."""
    if shortcut.extension() is None:
        pytest.skip("there is no call shortcut")


@pytest.fixture
def verdict(monkeypatch):
    def give(without_gradients, with_gradients=None):
        def timed(*sides):
            for side in sides:
                side()
            return with_gradients if torch.is_grad_enabled() else without_gradients

        monkeypatch.setattr(preference, "time_in_turns", timed)

    return give


class Small(nn.Linear):
    def __init__(self, activation):
        super().__init__(4, 4)
        self.activation = activation

    def forward(self, x):
        return self.activation(super().forward(x))


def model_answers(module, x):
    """The same for the first such call as for later ones."""
    found, before = [], sys.getprofile()
    for _ in range(2):
        codes = []
        sys.setprofile(lambda frame, *_, codes=codes: codes.append(frame.f_code))
        try:
            module(x)
        finally:
            sys.setprofile(before)
        found.append(Small.forward.__code__ in codes)
    (answer,) = set(found)
    return answer


@pytest.mark.parametrize(
    ("activation", "ratios", "small", "large"),
    [
        (F.gelu, LOSES, True, False),
        (F.gelu, TIES, False, False),
        (F.gelu, [], False, False),
        (torch.sin, WINS, False, False),
        (torch.sin, TIES, True, True),
        (torch.sin, [], True, True),
    ],
)
def test_it_takes_a_clear_result_to_change_who_answers(verdict, activation, ratios, small, large):
    verdict(ratios)
    module = fused.fuse(Small(activation), (randn(2, 4),))
    assert [model_answers(module, randn(rows, 4)) for rows in (4, 5)] == [small, large]


def test_training_has_a_verdict_of_its_own_and_the_race_leaves_no_trace(verdict):
    verdict(LOSES, WINS)
    model, x = Small(nn.Sequential(nn.GELU(), nn.Dropout())), randn(2, 4)
    before = torch.get_rng_state()
    with torch.enable_grad():
        module = fused.fuse(model, (x,))
        assert torch.equal(before, torch.get_rng_state())
        assert model.weight.grad is None
        assert not model_answers(module, x)
    assert model_answers(module, x)


def test_no_race_reaches_a_hook_or_repeats_a_write():
    hooked, learning, seen = Small(F.gelu), Small(nn.BatchNorm1d(4)), []
    hooked.weight.register_hook(seen.append)
    with torch.enable_grad():
        for model in (hooked, learning):
            fused.fuse(model, (randn(2, 4),))
    assert not seen
    assert learning.activation.num_batches_tracked == 0


def test_the_graph_keeps_what_only_it_can_answer(verdict):
    verdict(LOSES)
    model, x = Small(torch.sin), randn(2, 4)
    module = fused.fuse(model, (x,))
    assert model_answers(module, x)
    zeros = {name: torch.zeros_like(weight) for name, weight in model.named_parameters()}
    assert not torch.func.functional_call(module, zeros, (x,)).any()
    with pytest.raises(fused.UsageError, match="float64"):
        module(x.double())
    (node,) = module.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)
    node.target = torch.ops.aten.cos.default
    module.recompile()
    assert_close(module(x), F.linear(x, model.weight, model.bias).cos())


def test_a_kernel_of_the_user_s_is_called_whatever_it_costs(verdict):
    def reference(x):
        return x.sin().cos()

    verdict(LOSES)
    replace = {reference: lambda x: x.sin().cos()}
    module = fused.fuse(Small(reference), (randn(2, 4),), replace=replace)
    assert not model_answers(module, randn(2, 4))


def test_replaced_weights_are_still_warned_of(verdict):
    verdict(LOSES)
    model, x = Small(torch.sin), randn(2, 4)
    module = fused.fuse(model, (x,))
    module(x)
    model.weight = nn.Parameter(randn(4, 4))
    with pytest.warns(fused.graph.CaptureWarning, match="weights have been replaced"):
        assert_close(module(x), model(x))


def test_the_clock_finds_the_slower_side_and_spares_a_long_call(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(preference.time, "perf_counter", lambda: now[0])

    def taking(seconds):
        return lambda: now.__setitem__(0, now[0] + seconds)

    assert preference.time_in_turns(taking(3e-4), taking(1e-4)) == pytest.approx([3] * 31)
    assert preference.time_in_turns(pytest.fail, taking(0.02)) == []
