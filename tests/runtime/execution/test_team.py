"""The threads that the executor holds for a run of launches."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, randn

import fused
from fused.launch import settings

pytestmark = pytest.mark.usefixtures("without_gradients")


class LateLookUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(70, 70), nn.GELU(), nn.LayerNorm(70)) * 4
        self.table = nn.Embedding(9, 70)

    def forward(self, x, ids):
        return self.layers(self.layers(x) + self.table(ids))


@pytest.fixture
def served():
    x, ids = randn(61, 70), torch.randint(9, (61,))
    fast = fused.optimize(LateLookUp().eval(), (x, ids))
    wanted = fast(x, ids)
    with settings.parallel_threshold(0):
        yield fast, x, ids, wanted


@pytest.mark.parametrize("count", [2, 3, 9])
def test_callers_side_by_side_get_one_thread_s_bits(served, count):
    fast, x, ids, wanted = served

    def agrees(_):
        torch.set_num_threads(count)
        return all(torch.equal(fast(x, ids), wanted) for _ in range(5))

    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(agrees, range(3)))


def test_a_launch_that_refuses_its_data_lets_the_threads_go(served):
    fast, x, ids, wanted = served
    torch.set_num_threads(3)
    with pytest.raises(IndexError, match="out of range"):
        fast(x, ids + 9)
    assert torch.equal(fast(x, ids), wanted)
