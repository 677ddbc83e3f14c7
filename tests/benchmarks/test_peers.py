from functools import partial

import pytest
import torch

from fused.benchmarks import peers
from fused.benchmarks.case import UnavailableError
from fused.benchmarks.catalogue import select
from fused.benchmarks.process import CPU, measuring_with
from fused.harness.case_races import case_row


@pytest.mark.parametrize("case", select("sweep forward float32 17x"), ids=lambda case: case.name)
def test_peers_compute_the_same_function(untimed, monkeypatch, case):
    pytest.importorskip("onnxruntime")
    monkeypatch.setattr(peers, "compiled", lambda function: function)
    with measuring_with(threads=2):
        row = case_row(case, CPU, peers=True, seconds=0)
    checks = {peer.name: peer.check for peer in row.peers}
    assert checks.pop("copy") is None
    assert {"onnxruntime", "torch.compile"} <= checks.keys()
    assert set(checks.values()) == {"agrees"}


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(UnavailableError, match="'onnx' extra"):
        peers.onnx_runtime("result = Tanh(x)", {"x": torch.ones(1)})


def test_every_shape_is_compiled_statically_past_the_recompile_limit(monkeypatch):
    shapes = []

    def backend(graph, inputs):
        shapes.append([tuple(tensor.shape) for tensor in inputs])
        return graph

    def double(x):
        return x * 2

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    sizes = range(2, 4 + torch._dynamo.config.recompile_limit)
    for size in sizes:
        peers.compiled(double)(torch.ones(size))
    assert shapes == [[(size,)] for size in sizes]


def test_the_floor_moves_the_bytes_that_it_is_asked_to():
    assert peers.copy_floor(4096, CPU).call().nbytes == 2048
