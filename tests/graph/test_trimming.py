"""`fuse` takes out the ops that only rearrange values, unless anything could tell."""

import pytest
import torch
import torch.nn.functional as F

import fused

attend = F.scaled_dot_product_attention


def _ops(module):
    calls = (node for node in module.graph.nodes if node.op == "call_function")
    return {node.target.__name__.partition(".")[0] for node in calls}


def _expanded(x):
    batch, heads, length, width = x.shape
    return x[:, :, None, :, :].expand(-1, -1, 3, -1, -1).reshape(batch, 3 * heads, length, width)


def _interleaved(x):
    return x.repeat_interleave(3, 1)


def _tiled(x):
    return x[:, None].expand(-1, 3, -1, -1, -1).reshape(len(x), -1, *x.shape[2:])


def _heads(batch=2, length=5, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(batch, n, length, 8, dtype=dtype, requires_grad=True) for n in (6, 2, 2)]


def _shares_heads(module):
    return any(node.kwargs.get("enable_gqa") for node in module.graph.nodes)


def _assert_trains_alike(fast, function, args):
    results = fast(*args), function(*args)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), args) for y in results))


@pytest.mark.parametrize("repeat", [_expanded, _interleaved])
def test_repeated_heads_are_shared_at_any_size(repeat):
    def function(q, k, v):
        return attend(q, repeat(k), repeat(v), is_causal=True)

    fast = fused.fuse(function, _heads())
    assert _shares_heads(fast)
    assert not _ops(fast) & {"expand", "reshape", "repeat_interleave", "slice"}
    for args in (_heads(), _heads(3, 17)):
        _assert_trains_alike(fast, function, args)
    with torch.no_grad():
        torch.testing.assert_close(fused.optimize(fast, args)(*args), function(*args))


def _overwrites_its_keys(q, k, v):
    k = k * 2
    keys = _expanded(k)
    with torch.no_grad():
        k.zero_()
    return attend(q, keys, _expanded(v))


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: attend(q, _tiled(k), _tiled(v)),
        lambda q, k, v: attend(q, _expanded(k), _tiled(v)),
        lambda q, k, v: attend(q, _expanded(k).mul_(2), _expanded(v)),
        _overwrites_its_keys,
    ],
)
def test_other_copies_of_heads_stay(function):
    fast = fused.fuse(function, _heads())
    assert not _shares_heads(fast)
    _assert_trains_alike(fast, function, _heads())


def test_half_types_keep_their_copies():
    args = _heads(dtype=torch.bfloat16)
    fast = fused.fuse(lambda q, k, v: attend(q, _expanded(k), _expanded(v)), args)
    assert not _shares_heads(fast)


def test_views_that_equal_their_base_are_dropped():
    def function(x):
        return x[:, :, None].view(*x.shape, 1).cumsum(1)

    fast, x = fused.fuse(function, torch.randn(4, 5)), torch.randn(3, 7)
    assert not _ops(fast) & {"slice", "view"}
    torch.testing.assert_close(fast(x), function(x))


def test_a_view_that_is_whole_only_for_the_example_stays():
    fast, x = fused.fuse(lambda x: x[:8].cumsum(0), torch.randn(8, 5)), torch.randn(11, 5)
    torch.testing.assert_close(fast(x), x[:8].cumsum(0))


@pytest.mark.parametrize("finish", [lambda x: x, torch.Tensor.contiguous])
def test_a_returned_view_is_not_its_base(finish):
    x = torch.randn(4, 5)
    assert fused.fuse(lambda x: finish(x.view(x.shape)), x)(x) is not x
