"""What a kernel's function reads beside its arguments is never frozen."""

import copy
import gc
import pickle
import random
import types
import weakref

import pytest
import torch
from torch import nn

import fused
from fused.graph import CaptureWarning

X = torch.linspace(-2, 2, 11)
GAIN = 2.0
SETTINGS = {"gain": 2.0}


def _helper(x):
    return x * GAIN


@fused.kernel
def amplified(x):
    """Louder."""
    return _helper(x)


def test_globals_of_the_function_and_of_those_it_calls(monkeypatch):
    assert torch.equal(amplified(X), X * 2)
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    assert torch.equal(amplified(X), X * 3)
    monkeypatch.setitem(globals(), "_helper", lambda x: x * 5)
    assert torch.equal(amplified(X), X * 5)


def test_cells_items_attributes_and_defaults(monkeypatch):
    gain, config, history = 2.0, types.SimpleNamespace(gain=1.0), [1.0]

    def scaled(x, more=1.0):
        return x * (gain * config.gain * SETTINGS["gain"] * history[-1] * more)

    kernel = fused.kernel(scaled)
    changes = [
        lambda: setattr(config, "gain", 3.0),
        lambda: monkeypatch.setitem(SETTINGS, "gain", 5.0),
        lambda: history.append(7.0),
        lambda: setattr(scaled, "__defaults__", (0.5,)),
    ]
    for change in changes:
        kernel(X)
        change()
        assert torch.equal(kernel(X), scaled(X))
    gain = 11.0
    assert torch.equal(kernel(X), scaled(X))


def test_an_unchanged_function_is_not_traced_again(monkeypatch):
    kernel = fused.kernel(lambda x: x * GAIN)
    kernel(X)
    monkeypatch.setattr(kernel, "_trace", None)
    assert torch.equal(kernel(X + 1), (X + 1) * 2)


def test_a_branch_that_only_another_shape_takes(monkeypatch):
    kernel = fused.kernel(lambda x: x * (GAIN if len(x) > 5 else SETTINGS["gain"]))
    for x in (X, X[:9], X[:3], X[:2]):
        assert torch.equal(kernel(x), x * 2)
    monkeypatch.setitem(SETTINGS, "gain", 5.0)
    assert torch.equal(kernel(X[:2]), X[:2] * 5)
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    assert torch.equal(kernel(X[:9]), X[:9] * 3)


def test_a_closed_over_tensor_is_an_input():
    weight = torch.ones(11)
    kernel = fused.kernel(lambda x: x * weight)
    kernel(X)
    weight.mul_(3)
    assert torch.equal(kernel(X), X * 3)
    weight = torch.full((11,), 4.0)
    assert torch.equal(kernel(X), X * 4)
    weight.requires_grad_()
    assert torch.equal(torch.autograd.grad(kernel(X), weight, torch.ones(11))[0], X)


class Scale(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.weight, self.gain = nn.Parameter(torch.ones(11)), gain

    @fused.kernel
    def forward(self, x):
        return x * self.weight * (self.gain if self.training else 1.0)


def test_as_a_method_it_follows_each_instance():
    first, second = Scale(2.0), Scale(3.0)
    assert torch.equal(first(X), X * 2)
    assert torch.equal(second(X), X * 3)
    assert torch.equal(first.eval()(X), X)
    second.weight = nn.Parameter(torch.full((11,), 2.0))
    second(X).sum().backward()
    assert torch.equal(second.weight.grad, X * 3)
    assert torch.equal(pickle.loads(pickle.dumps(second))(X), X * 6)
    second(X.half())
    assert second.half()(X.half()).dtype == torch.float16


def test_traces_keep_neither_a_module_nor_a_replaced_tensor_alive():
    module = Scale(2.0)
    for x in (X, X[None]):
        module(x)
    gone = [weakref.ref(module.weight)]
    module.weight = nn.Parameter(torch.ones(11))
    module(X)
    gc.collect()
    assert gone[0]() is None
    assert torch.equal(copy.deepcopy(module)(X), X * 2)
    gone = [weakref.ref(module), weakref.ref(module.weight)]
    del module
    gc.collect()
    assert [each() for each in gone] == [None, None]


def test_a_model_with_such_a_method_stays_served():
    module = Scale(2.0).eval()
    planned = fused.optimize(module, (X,))
    module(X)
    assert torch.equal(planned(X), X)
    (row,) = fused.runtime.usage(planned).modules
    assert (row.captures, row.served) == (1, 1)
    module.gain = 4.0
    for fast in (planned, torch.compile(module, backend="eager", fullgraph=True)):
        module.train()
        assert torch.equal(fast(X), X * 4)


def _counting():
    state = types.SimpleNamespace(calls=0)

    def counted(x):
        state.calls += 1
        return x * state.calls

    return counted


def _drawing():
    draws = random.Random(0)
    return lambda x: x * draws.random()


def _reading_a_tensor():
    def read(x):
        return x * gain.tolist()

    gain = torch.tensor(2.0)
    read.between_calls = lambda: gain.add_(1)
    return read


@pytest.mark.parametrize("make", [_counting, _drawing, _reading_a_tensor])
def test_what_cannot_be_followed_runs_on_every_call(make):
    plain, function = make(), make()
    kernel = fused.kernel(function)
    with pytest.warns(CaptureWarning, match="traced again on every call"):
        assert torch.equal(kernel(X), plain(X))
    for _ in range(2):
        for each in (plain, function):
            getattr(each, "between_calls", int)()
        assert torch.equal(kernel(X), plain(X))


def test_it_has_its_function_s_name_and_can_be_copied():
    assert (amplified.__name__, amplified.__doc__) == ("amplified", "Louder.")
    assert pickle.loads(pickle.dumps(amplified)) is amplified
    wrapped = fused.kernel(_helper)
    wrapped(X)
    for other in (pickle.loads(pickle.dumps(wrapped)), copy.deepcopy(wrapped)):
        assert torch.equal(other(X), X * 2)
