import json
import re

import pytest
import torch
from typer.testing import CliRunner

import fused
from fused.cli.app import app
from fused.perf import figures

MODEL = """
from torch import nn

def make():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.Linear(32, 2))
"""


@pytest.fixture
def model(tmp_path):
    (tmp_path / "mine.py").write_text(MODEL)
    return f"{tmp_path / 'mine.py'}:make"


def run(*words):
    result = CliRunner().invoke(app, words)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_explain_shows_the_arena_beside_its_bound(model):
    text = run("explain", model, "--input", "8x16")
    assert "arena 2 KiB (lower bound 2 KiB, without reuse 2 KiB)" in text.replace(".00", "")
    assert (
        json.loads(run("explain", model, "--input", "4x16", "--format=json"))["arena"]["size"]
        == 1024
    )
    assert re.search(r"optimize runs \d+ steps in .*\n\nop +steps +time +share\nfused::", text)
    assert "arena" not in run("explain", model, "--input", "4x16", "--no-arena")


def test_bench_times_a_users_model_and_reports_what_it_holds(model):
    (row,) = fused.bench(model=model, inputs=["4x16"], seconds=0).rows
    assert row.name == f"{model} 4x16 float32"
    assert row.head.memory.allocations == 1 < row.base.memory.allocations
    assert row.head.memory.held_bytes > row.base.memory.held_bytes == 0
    with pytest.raises(fused.UsageError, match="not both"):
        fused.bench("gelu", model=model)


def test_the_ablation_times_every_stage():
    (row,) = fused.bench("ablation deep_and_wide", seconds=0).rows
    assert [peer.name for peer in row.peers if peer.ratio] == ["fusion", "fusion + packing"]


def test_the_figure_has_a_rectangle_for_each_block():
    x = torch.randn(8, 16)
    plan = fused.optimize(lambda x: ((x * 2).cumsum(0) + x).sum(0) * 2, x).memory_plan(x)
    bars = figures.lifetimes(plan).data
    assert sorted(size for bar in bars for size in bar.y) == sorted(
        block.size / 1024 for block in plan.blocks
    )
