"""The command for a GPU host, with the CPU standing in for the GPU."""

import json
import subprocess
import sys

import pytest
import torch

from fused.benchmarks.catalogue import select
from fused.benchmarks.process import CPU
from fused.perf.comparison.comparison import Comparison
from fused.perf.comparison.model import Verdict
from tools import gpu_check

SUITE = """
import pytest
def test_good(): pass
def test_bad(): assert 1 + 1 == 3
def test_absent(): pytest.skip()
"""


def test_one_file_holds_the_cuda_hosts_tests_and_measurements(tmp_path, monkeypatch):
    (tmp_path / "test_suite.py").write_text(SUITE)
    case = "softmax 1x64 float32"
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(gpu_check, "TESTS", (str(tmp_path / "test_suite.py"),))
    monkeypatch.setattr(gpu_check, "PATTERNS", (case, case))
    monkeypatch.setattr(gpu_check, "current_gpu", lambda: CPU)
    monkeypatch.setattr(gpu_check, "build_everything", lambda: None)
    monkeypatch.setattr("fused.benchmarks.peers.compiled", lambda function: function)
    assert gpu_check.check(tmp_path / "new" / "gpu.json", seconds=3600) == 3
    result = Comparison.from_json((tmp_path / "new" / "gpu.json").read_text())
    assert result.notes[0] == "Tests: 1 passed, 1 failed, 1 skipped."
    measured, failed = result.rows
    assert (measured.name, measured.head.value > 0) == (case, True)
    assert (failed.name, failed.verdict) == ("test_bad", Verdict.FAILED)
    assert "1 + 1" in failed.traceback


def test_cuda_cases_past_the_deadline_are_reported_as_not_measured():
    cases = [case for pattern in gpu_check.PATTERNS for case in select(pattern)]
    (row,) = gpu_check.run_benchmarks(cases, CPU, deadline=float("-inf")).rows
    assert f"{len(cases)} of {len(cases)} cases were not measured" in row.note


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would run")
def test_without_cuda_it_says_so_and_imports_no_extra(tmp_path):
    absent = ["asv", "asv_runner", "plotly", "pandas", "json5", "platformdirs", "typer"]
    code = f"import sys; sys.modules.update(dict.fromkeys({json.dumps(absent)}))\n"
    code += "import runpy; runpy.run_module('tools.gpu_check', run_name='__main__')"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=gpu_check.ROOT, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr[:13]) == (2, "error: torch ")
