"""A repeated call runs none of our checks in Python, and any other call runs them all."""

import sys
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.nn.modules.module import register_module_forward_hook
from torch.testing import assert_close

import fused
from fused.graph import FallbackWarning
from fused.graph.following import bare_graphs, fused_module
from fused.launch import shortcut


@pytest.fixture(autouse=True)
def _native():
    if shortcut.extension() is None:
        pytest.skip("there is no call shortcut")


def is_direct(module, *args, **kwargs):
    codes, before = [], sys.getprofile()
    sys.setprofile(lambda frame, *_: codes.append(frame.f_code))
    try:
        module(*args, **kwargs)
    finally:
        sys.setprofile(before)
    return fused_module._FusedFollower.call.__code__ not in codes


def test_each_kind_of_call_comes_the_long_way_once():
    model = nn.Sequential(nn.Linear(4, 4), nn.GELU())
    module = fused.fuse(model, (randn(2, 4),))
    inputs = randn(2, 4), randn(3, 4), randn(4, 2).t(), randn(2, 4, requires_grad=True)
    assert [is_direct(module, x) for x in inputs * 2] == [False] * 4 + [True] * 4
    model.unread = 1
    assert [is_direct(module, x) for x in inputs] == [False, True, True, True]
    assert_close(list(map(module, inputs)), list(map(model, inputs)))


def test_keywords_containers_and_inputs_with_gaps():
    def model(pair, *, table, mode):
        flat = pair[0].contiguous().view(-1) - pair[1].flatten()
        return {"flat": [flat, None], "rest": (table["b"] / table["a"], mode)}

    def call(x):
        return ([x, x + 1],), {"mode": "fast", "table": {"a": x + 2, "b": x + 3}}

    module = fused.fuse(model, *call(randn(3, 3)))
    for x in (randn(3, 3), randn(3, 3).t()):
        args, kwargs = call(x)
        assert [is_direct(module, *args, **kwargs) for _ in range(2)] == [False, True]
        ours, theirs = module(*args, **kwargs), model(*args, **kwargs)
        assert repr(ours) == repr(theirs)
    with pytest.raises(fused.UsageError, match="holds only if"):
        module(*args, **kwargs | {"mode": "slow"})


def test_equal_numbers_and_tensors_are_told_apart():
    def model(x, y, n):
        return x * n if x is y else y + n

    x, y = torch.arange(4), torch.arange(4) + 5
    module = fused.fuse(model, (x, y, 1))
    for args in [(x, y, 1), (x, y, 1.0), (x, x, 1)] * 2:
        assert_close(module(*args), model(*args))


def test_hooks_and_a_new_forward_are_not_skipped():
    module, x = fused.fuse(torch.sin, (randn(2),)), randn(2)

    def own_only(called, *_):
        return x if called is module else None

    for register in (module.register_forward_hook, register_module_forward_hook):
        module(x)
        assert is_direct(module, x)
        with register(own_only):
            assert all(module(x) is x for _ in range(2))
    module.forward = torch.cos
    assert_close(module(x), x.cos())


def test_the_model_gets_a_repeated_call_on_which_the_graph_fails():
    def model(table, index):
        try:
            return table[index]
        except IndexError:
            return table[:1]

    table, good, bad = randn(3), torch.tensor([2]), torch.tensor([7])
    module = fused.fuse(model, (table, good))
    for index in (good, bad, good):
        assert_close(module(table, index), model(table, index))
    assert is_direct(module, table, bad)


def test_autocast_in_another_dtype_is_noticed():
    model, x = nn.Linear(4, 4), randn(2, 4)
    with torch.autocast("cpu", torch.bfloat16):
        module = fused.fuse(model, (x,))
        assert [is_direct(module, x) for _ in range(2)] == [False, True]
    with torch.autocast("cpu", torch.float16), pytest.raises(fused.UsageError, match="autocast"):
        module(x)


def test_a_model_that_always_answers_is_checked_only_now_and_then(monkeypatch):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0

        def forward(self, x):
            self.calls += 1
            return x.sin()

    model, x = Counting(), randn(2)
    with pytest.warns(FallbackWarning, match="writes to"):
        module = fused.fuse(model, (x,))
    ticks = iter(range(10**6))
    monkeypatch.setattr(fused_module, "_FALLBACKS_TO_SETTLE", 2)
    monkeypatch.setattr(fused_module, "_SECONDS_BETWEEN_CHECKS", 3)
    monkeypatch.setattr(time, "perf_counter", ticks.__next__)
    assert [int(is_direct(module, x)) for _ in range(7)] == [0, 0, 1, 1, 1, 0, 1]
    assert model.calls == 7


def _all_bound_ops(x, w, index, recurrent):
    y, image, flags = x.abs() + 1, x.view(1, 2, 2, -1), x > 0
    own, line, cube = x.clone(), x.unsqueeze(0), w.expand(2, -1, -1)
    own.add_(x).sub_(1).mul_(y).div_(2).relu_()
    F.hardtanh(F.silu(own, inplace=True), inplace=True)
    own[1:].copy_(x[:-1])
    of_one = (torch.neg, torch.reciprocal, torch.square, torch.sqrt, torch.rsqrt, torch.exp)
    of_one += (torch.log, torch.log1p, torch.sin, torch.cos, torch.tanh, torch.sigmoid, torch.erf)
    of_one += (F.relu, F.relu6, F.leaky_relu, F.elu, F.silu, F.gelu, F.softplus, F.hardtanh)
    of_one += (F.hardswish, torch.triu, torch.tril, torch.sum, torch.mean, torch.max, torch.min)
    of_one += (torch.argmax, torch.zeros_like, torch.ones_like, torch.t, torch.flatten)
    of_two = (torch.add, torch.sub, torch.rsub, torch.mul, torch.div, torch.pow, torch.eq, torch.ne)
    of_two += (torch.lt, torch.le, torch.gt, torch.ge, torch.clamp_min)
    along = (torch.sum, torch.mean, torch.amax, torch.argmax, torch.cumsum, torch.softmax)
    along += (torch.log_softmax, torch.squeeze, torch.unbind)
    lstm, gru, lstm_cell, gru_cell = recurrent
    return (
        [f(y) for f in of_one],
        [f(y, other) for f in of_two for other in (x, 2, 0.5)],
        [f(x, -1) for f in along],
        [own, torch.add(x, y, alpha=3), torch.ops.aten.add.Scalar(x, 2, 3), x.sum(0, keepdim=True)],
        [torch.div(x, y, rounding_mode="floor"), 2**x, x.clamp(max=0), x.maximum(y), x.minimum(y)],
        [*x.max(1), *x.min(0, True), torch.where(flags, x, 0), x.masked_fill(flags, 2)],
        [F.dropout(x, 1.0), x.to(torch.int64), x.to("cpu", torch.float64)],
        [F.linear(x, w), x @ w, x.mm(w), cube.bmm(cube), torch.addmm(x, x, w, beta=2, alpha=3)],
        [cube.baddbmm(cube, cube), F.scaled_dot_product_attention(cube, cube, cube, scale=2)],
        [f(line, w[..., None], padding=1) for f in (F.conv1d, F.conv_transpose1d)],
        [f(image, w.view(2, 2, 2, 2), padding=(1, 0)) for f in (F.conv2d, F.conv_transpose2d)],
        [F.embedding(index, w), x.gather(1, index), F.pad(x, (1, 0), value=2), F.mse_loss(x, y)],
        [f(image, 2) for f in (F.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d, F.group_norm)],
        [F.batch_norm(x, w[0], y[0]), lstm(line)[0], gru(line)[0], *lstm_cell(x), gru_cell(x)],
        [torch.cat([x, y], 1), torch.stack([x, y]), *x.split(3), *x.split([1, 3]), *x.chunk(2, 1)],
        [x.reshape(2, -1), x.unflatten(1, (2, 2)), x.transpose(0, 1).contiguous(), x.detach()],
        [image.permute(3, 1, 0, 2), x.repeat(2, 1), x[:, 1:], x[::2, :-1], x[-3 : len(x) - 1]],
        [torch.arange(len(x)), torch.arange(1, 2, 0.5), torch.zeros(len(x)), torch.ones(2, 1)],
    )


def test_torch_s_own_functions_read_their_ops_arguments_alike():
    layers = nn.ModuleList(kind(4, 4) for kind in (nn.LSTM, nn.GRU, nn.LSTMCell, nn.GRUCell))
    args = randn(4, 4), randn(4, 4), torch.tensor([[0, 3]])

    def model(*args):
        return _all_bound_ops(*args, layers)

    module = fused.graph.tracing.capture.capture(model, args, dynamic=False)
    names = {getattr(node.target, "_opname", None) for node in module.graph.nodes}
    assert not (untested := bare_graphs.BOUND - names), sorted(untested)
    assert all(map(bare_graphs._binding, bare_graphs.BOUND))
    assert_close(bare_graphs.bare_function(module)(*args), model(*args), rtol=0, atol=0)
