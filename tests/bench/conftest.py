"""`pytest tests/bench` times and saves. A wider run executes each case once, untimed."""

from pathlib import Path

import pytest
import torch
from pytest_benchmark.utils import get_tag

import fused
from fused.measure.machines.series import describe_hardware

_DEFAULT_STORAGE = "file://./.benchmarks"


def _asked_for_timings(config):
    here = Path(__file__).parent.resolve()
    targets = [config.invocation_params.dir / arg.partition("::")[0] for arg in config.args]
    return all(target.resolve().is_relative_to(here) for target in targets)


def pytest_configure(config):
    if not _asked_for_timings(config):
        return
    option = config.option
    if option.benchmark_storage == _DEFAULT_STORAGE:
        option.benchmark_storage = str(config.rootpath / "results" / "pytest")
    option.benchmark_autosave = get_tag()
    option.benchmark_save_data = True
    option.benchmark_columns = option.benchmark_columns or ["median", "iqr", "rounds"]


@pytest.fixture
def benchmark(benchmark, pytestconfig):
    benchmark.disabled = benchmark.disabled or not _asked_for_timings(pytestconfig)
    return benchmark


def pytest_benchmark_update_machine_info(machine_info):
    # Named as in asv's results, since a host name changes with every runner.
    machine_info["node"] = describe_hardware()["machine"]
    machine_info.update(torch=str(torch.__version__), isa=fused.ops.instruction_set())
