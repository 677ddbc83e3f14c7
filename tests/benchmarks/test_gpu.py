"""GPU timing, against a simulated GPU whose kernels take known times."""

from types import SimpleNamespace

import pytest
import torch
from asv_runner.benchmarks.time import TimeBenchmark

import fused
from fused.benchmarks import gpu, history
from fused.benchmarks.case import Case, Implementation, Mode, PreparedCase, UnavailableError
from fused.benchmarks.gpu import GpuStopwatch
from fused.errors import UsageError
from fused.harness import runner

CUDA = torch.device("cuda", 0)
CYCLE = 0.5e-9


class SimulatedGpu:
    """One stream. The host's clock moves when it launches or waits, and the GPU's runs behind."""

    def __init__(self):
        self.host = self.free_at = 0.0
        self.cache_is_warm = False

    def queue(self, seconds, launch=2e-6):
        self.host += launch
        self.free_at = max(self.free_at, self.host) + seconds

    def work(self, kernels, launch):
        def call():
            self.queue(kernels / 2 if self.cache_is_warm else kernels, launch)
            self.cache_is_warm = True
            return torch.ones(1)

        return call

    def flush(self):
        self.queue(60e-6)
        self.cache_is_warm = False

    def synchronize(self):
        self.host = max(self.host, self.free_at)

    def event(self, enable_timing):
        def record():
            self.queue(0, launch=0)
            event.time = self.free_at

        event = SimpleNamespace(record=record, synchronize=self.synchronize)
        event.query = lambda: event.time <= self.host
        event.elapsed_time = lambda end: (end.time - event.time) * 1000
        return event


@pytest.fixture
def simulated(monkeypatch):
    device = SimulatedGpu()
    cuda = SimpleNamespace(
        is_available=lambda: True,
        current_device=lambda: 0,
        get_device_properties=lambda _: SimpleNamespace(L2_cache_size=1),
        Event=device.event,
        _sleep=lambda cycles: device.queue(cycles * CYCLE),
    )
    buffer = SimpleNamespace(sum=device.flush)
    stand_in = SimpleNamespace(
        cuda=cuda, zeros=lambda *_, **__: buffer, float32=torch.float32, device=torch.device
    )
    monkeypatch.setattr(gpu, "torch", stand_in)
    monkeypatch.setattr(gpu, "time", SimpleNamespace(perf_counter=lambda: device.host))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Simulated GPU")
    return device


@pytest.mark.parametrize("launch", [5e-6, 3e-3])
def test_cuda_kernel_time_leaves_out_the_launch_and_starts_cold(simulated, launch):
    stopwatch, call = GpuStopwatch(CUDA), simulated.work(kernels=8e-6, launch=launch)
    for _ in range(30):
        taken = stopwatch(call)
        assert (taken.kernels, taken.launch) == pytest.approx((8e-6, launch))


@pytest.mark.parametrize("launch", [5e-6, 3e-3])
def test_cuda_is_timed_without_torchs_private_sleep(simulated, launch):
    del gpu.torch.cuda._sleep
    taken = GpuStopwatch(CUDA)(simulated.work(kernels=8e-6, launch=launch))
    assert (taken.kernels, taken.launch) == pytest.approx((8e-6, launch))


def test_a_call_that_waits_for_cuda_is_not_given_a_time(simulated):
    with pytest.raises(UnavailableError, match="waits for the GPU"):
        GpuStopwatch(CUDA)(simulated.synchronize)


def test_a_cuda_run_shows_kernels_launches_memory_and_the_gpu(simulated):
    implementations = {
        "eager": lambda: Implementation(simulated.work(kernels=30e-6, launch=9e-6)),
        "fused": lambda: Implementation(simulated.work(kernels=10e-6, launch=4e-6)),
    }
    prepared = PreparedCase(implementations, lambda: [torch.ones(1)], bytes_moved=8, flops=1)
    case = Case("op", (1,), "float32", Mode.FORWARD, frozenset(), lambda *_: prepared)
    result = runner.run_cases([case], CUDA, peers=False, seconds=0)
    (row,) = result.rows
    assert row.speedup.estimate == pytest.approx(3)
    launches = {peer.name: peer.measurement.value for peer in row.peers}
    assert launches == pytest.approx({"eager launch": 9e-6, "fused launch": 4e-6})
    assert row.fastest_peer is None
    assert (row.head.memory.peak_bytes, row.head.memory.allocations) == (4, 1)
    assert row.check == "agrees"
    assert "Simulated GPU" in repr(result)


def test_a_model_on_cuda_that_is_slow_to_launch_is_slow(simulated):
    implementations = {
        "eager": lambda: Implementation(simulated.work(kernels=30e-6, launch=9e-6)),
        "fused": lambda: Implementation(simulated.work(kernels=10e-6, launch=60e-6)),
    }
    prepared = PreparedCase(implementations, lambda: [torch.ones(1)], 8, 1, is_model=True)
    case = Case("model", (1,), "float32", Mode.FORWARD, frozenset(), lambda *_: prepared)
    (row,) = runner.run_cases([case], CUDA, peers=False, seconds=0).rows
    assert (row.speedup.estimate, row.verdict) == (pytest.approx(0.5), "slower")


def as_asv_loads(suite):
    instance = suite()
    benchmark = TimeBenchmark("time_call", instance.time_call, [instance.time_call, instance])
    benchmark.set_param_idx(0)
    return benchmark


@pytest.mark.parametrize(
    ("suite", "seconds"), [(history.GpuKernels, 10e-6), (history.GpuLaunch, 4e-6)]
)
def test_asv_records_cuda_time_from_the_events(simulated, monkeypatch, suite, seconds):
    monkeypatch.setattr(history, "_ready", lambda *_: simulated.work(kernels=10e-6, launch=4e-6))
    monkeypatch.setattr(history, "_gpu_stopwatch", lambda: GpuStopwatch(CUDA))
    benchmark = as_asv_loads(suite)
    assert not benchmark.do_setup()
    samples = benchmark.do_run()["samples"]
    assert samples == pytest.approx([seconds] * max(len(samples), 10))


def test_without_cuda_asv_skips_and_bench_refuses(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert as_asv_loads(history.GpuKernels).do_setup()
    with pytest.raises(UsageError, match=r"cannot measure on cuda: torch .*fused doctor"):
        fused.bench(device="cuda")
    with pytest.raises(UsageError, match="device must be"):
        fused.bench(device="tpu")
