import pytest
import torch

from fused.benchmarks.memory import MemoryUse, probe_memory

MIB = 1 << 20


def block(size):
    return torch.empty(size, dtype=torch.uint8)


def test_doing_nothing_uses_nothing():
    assert probe_memory(lambda: None) == MemoryUse(0, 0)


def test_a_large_set_up_does_not_hide_a_small_call():
    block(64 * MIB)
    assert probe_memory(lambda: block(8 * MIB)) == MemoryUse(8 * MIB, 1)


def test_the_peak_counts_only_what_is_alive_together():
    def call():
        kept = block(100)
        block(1000)
        block(500)
        return kept

    assert probe_memory(call) == MemoryUse(1100, 3)


def test_the_backward_pass_is_seen():
    x = torch.ones(1000, requires_grad=True)
    y, upstream = x.tanh(), torch.ones(1000)
    assert probe_memory(lambda: torch.autograd.grad(y, x, upstream)) == MemoryUse(4000, 1)


def test_the_probe_is_silent_and_survives_a_failure(capfd):
    with pytest.raises(ZeroDivisionError):
        probe_memory(lambda: 1 / 0)
    assert probe_memory(lambda: block(64)) == MemoryUse(64, 1)
    assert capfd.readouterr() == ("", "")
