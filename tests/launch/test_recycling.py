import pytest
import torch

import fused
from fused import ops
from fused.launch import shortcut

MIB = 1 << 20


@pytest.fixture(autouse=True)
def _empty_shelf():
    if shortcut.extension() is None:
        pytest.skip("the shortcut does not build here")
    ops.limit_recycling(0)
    ops.limit_recycling(512 * MIB)
    yield
    ops.limit_recycling(512 * MIB)


def planned_input(mebibytes):
    x = torch.randn(mebibytes * MIB // 4)
    ops.gelu(x)
    return x


@pytest.mark.parametrize("mebibytes", [2, 33])
def test_a_freed_result_is_reused_and_a_live_one_never(mebibytes):
    x = planned_input(mebibytes)
    kept, freed = ops.gelu(x), ops.gelu(x)
    expected, address, view = kept.clone(), freed.data_ptr(), kept[5:]
    del kept, freed
    assert ops.recycled_bytes() == x.nbytes
    again, another = ops.gelu(x), ops.gelu(-x)
    assert again.data_ptr() == address != another.data_ptr()
    assert torch.equal(again, expected)
    assert torch.equal(view, expected[5:])


def test_an_optimized_model_reuses_only_outputs_that_were_freed():
    model, x = torch.nn.Linear(2, 2048).requires_grad_(False), torch.randn(1024, 2)
    fast = fused.optimize(model, (x,))
    kept, freed = fast(x), fast(x)
    address = freed.data_ptr()
    del freed
    again, another = fast(2 * x), fast(-x)
    assert again.data_ptr() == address
    torch.testing.assert_close((kept, again, another), (model(x), model(2 * x), model(-x)))


def test_what_is_kept_is_bounded_in_blocks_and_bytes():
    x = planned_input(2)
    results = [ops.gelu(x) for _ in range(9)]
    results.clear()
    assert ops.recycled_bytes() == 8 * MIB
    ops.limit_recycling(5 * MIB)
    assert ops.recycled_bytes() == 4 * MIB
    ops.limit_recycling(0)
    ops.gelu(x)
    assert ops.recycled_bytes() == 0


def test_a_recycled_result_is_an_ordinary_tensor():
    x = planned_input(2)
    result = ops.gelu(x)
    expected = result.clone()
    assert torch.equal(torch._lazy_clone(result).add_(0), expected)
    assert torch.equal(result.resize_(len(x) * 2)[: len(x)], expected)
    assert torch.equal(ops.gelu(x).share_memory_(), expected)
