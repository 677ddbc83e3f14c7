"""The cases run beside old commits, so they survive a change in torch without `torch_compat`."""

import importlib
import sys

import pytest
import torch

import fused
from fused.benchmarks import model_peers
from fused.benchmarks.case import UnavailableError
from fused.benchmarks.memory import MemoryUse, probe_memory

LEGACY_PROFILER = [
    "torch.autograd.profiler_legacy",
    "torch.autograd:_enable_profiler_legacy",
    "torch.autograd:_disable_profiler_legacy",
]
MODEL = (torch.nn.Linear(2, 2), (torch.ones(1, 2),), {})


@pytest.fixture
def remove(monkeypatch):
    def remove(name):
        module, _, attribute = name.partition(":")
        if attribute:
            monkeypatch.delattr(importlib.import_module(module), attribute)
        else:
            monkeypatch.setitem(sys.modules, module, None)

    return remove


@pytest.mark.parametrize("name", LEGACY_PROFILER)
def test_bench_has_the_same_memory_columns_without_the_legacy_profiler(remove, name):
    def memory():
        (row,) = fused.bench("bias_gelu 1x3072 float32 forward", seconds=0).rows
        return row.base.memory, row.head.memory

    before = memory()
    remove(name)
    assert memory() == before
    assert before[0].peak_bytes == 2 * before[1].peak_bytes == 2 * 3072 * 4


def test_the_public_profiler_counts_what_is_alive_together(remove):
    def call():
        kept = torch.empty(25)
        torch.empty(250)
        torch.empty(125)
        return kept

    remove(LEGACY_PROFILER[0])
    assert probe_memory(call) == MemoryUse(1100, 3)


@pytest.mark.parametrize("name", ["torch.utils._pytree", "torch.utils._pytree:tree_leaves"])
def test_a_models_outputs_are_found_without_pytree(remove, name):
    a, b, c = torch.arange(3).unbind()
    remove(name)
    assert model_peers.tensors_of({"x": (a, [b, "text"]), "y": c, "z": None}) == [a, b, c]


def test_without_inductors_settings_only_that_peer_is_missing(remove, monkeypatch):
    monkeypatch.setattr(model_peers, "compiled", lambda function: function)
    remove("torch._inductor")
    with pytest.raises(UnavailableError, match=r"has no torch\._inductor\.config"):
        model_peers.ModelPeers(*MODEL).builders(*MODEL[1:])["torch.compile"]()


def test_without_tree_map_the_exporters_say_what_is_missing(remove):
    flat = model_peers.Flat(*MODEL)
    remove("torch.utils._pytree:tree_map_only")
    with pytest.raises(UnavailableError, match="tree_map_only"):
        flat(*MODEL[1])
