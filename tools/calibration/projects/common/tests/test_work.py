import pytest
import workloads


@pytest.mark.parametrize("case", list(workloads.STEPS))
def test_work(benchmark, case):
    benchmark(workloads.run, case)
