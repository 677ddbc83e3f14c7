import math
from dataclasses import replace

import pytest
import torch

import fused
from fused.benchmarks.catalogue import select
from fused.benchmarks.process import CPU
from fused.benchmarks.workload import Workload
from fused.errors import ExitStatus
from fused.harness.runner import run_cases
from fused.harness.summary import summarise
from fused.harness.turns import noise_warning
from fused.perf.comparison.model import Peer, Ratio, Row, Verdict

DOUBLE = Workload(
    name="double",
    needs=(),
    inputs=lambda make, size: {"x": make.normal(size)},
    eager=lambda x: x + x,
    fused=lambda ops, x: x * 2,
    flops_per_element=1,
)


def run(*workloads, peers=False):
    cases = [case for workload in workloads for case in workload.cases("test", [(64,)])]
    return run_cases(cases, CPU, peers=peers, seconds=0)


def test_a_row_has_times_memory_and_parameters():
    (row,) = run(DOUBLE).rows
    assert row.speedup.low <= row.speedup.estimate <= row.speedup.high
    assert row.base.memory.peak_bytes == 256
    assert (row.bytes_moved, row.flops, row.params["elements"]) == (512, 64, "64")


def test_a_nan_is_never_timed_and_the_run_goes_on():
    calls = []
    broken = replace(DOUBLE, fused=lambda ops, x: calls.append(1) or x * math.nan)
    comparison = run(broken, DOUBLE)
    failed, fine = comparison.rows
    assert (failed.verdict, failed.head, len(calls)) == (Verdict.FAILED, None, 1)
    assert "fused's output 0 has nan" in failed.note
    assert fine.head
    assert comparison.exit_status is ExitStatus.INCOMPLETE


def test_a_fallback_is_never_timed():
    def in_float64(ops, x):
        return ops.gelu(x.double()).float()

    (row,) = run(replace(DOUBLE, eager=torch.nn.functional.gelu, fused=in_float64)).rows
    assert (row.verdict, row.head) == (Verdict.FAILED, None)
    assert row.note.startswith("not timed: gelu")


def test_an_op_that_this_version_lacks_is_a_skip():
    (row,) = run(replace(DOUBLE, needs=("teleport",))).rows
    assert row.verdict is Verdict.SKIPPED
    assert "teleport" in row.note


def test_a_crash_keeps_its_traceback():
    (row,) = run(replace(DOUBLE, fused=lambda ops, x: 1 / 0)).rows
    assert row.verdict is Verdict.FAILED
    assert "ZeroDivisionError" in row.traceback


def test_an_interrupt_keeps_what_was_measured():
    def interrupt(ops, x):
        raise KeyboardInterrupt

    done, stopped = run(DOUBLE, replace(DOUBLE, fused=interrupt), DOUBLE).rows
    assert done.head
    assert "2 of 3 cases were not measured" in stopped.note


def test_a_wrong_or_broken_peer_is_named_and_left_out(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: 1 / 0)
    (row,) = run(replace(DOUBLE, tuned=lambda x: x), peers=True).rows
    peers = {peer.name: peer for peer in row.peers}
    assert row.head
    assert peers["copy"].floor
    assert peers["eager tuned"].measurement is None
    assert "ZeroDivisionError" in peers["torch.compile"].note


def test_the_callers_state_is_left_alone():
    threads, random_state = torch.get_num_threads(), torch.get_rng_state()
    with torch.inference_mode():
        comparison = fused.bench("softmax 1x64 float32 +backward", seconds=0)
    assert comparison.exit_status is ExitStatus.OK
    assert comparison.machine.threads == 1
    assert torch.get_num_threads() == threads
    assert torch.equal(torch.get_rng_state(), random_state)


def test_the_crossover_needs_threads():
    (row,) = fused.bench("sum_workers 10 float32").rows
    assert row.verdict is Verdict.SKIPPED
    assert "--threads 2" in row.note


@pytest.mark.parametrize("wrong", [{"threads": 0}, {"threads": 10**6}, {"seconds": math.nan}])
def test_bad_settings_are_refused(wrong):
    with pytest.raises(fused.UsageError, match=next(iter(wrong))):
        fused.bench(**wrong)


def test_the_summary_judges_against_the_fastest_rival_and_not_the_floor():
    def outcome(name, over_eager, **over_peers):
        peers = [Peer(n, None, Ratio(ratio), floor=n == "copy") for n, ratio in over_peers.items()]
        return *select(name), Row(name, Verdict.FASTER, ratio=Ratio(over_eager), peers=tuple(peers))

    outcomes = [
        outcome("sum 1x64 float32", 1 / 8, onnxruntime=0.1, copy=9),
        outcome("sum 128x768 float32", 0.5, onnxruntime=2),
        outcome("sum 8192x5120 float32 out=", 1.5),
    ]
    assert list(summarise(outcomes)) == [
        "float32 forward, 2 cases: geometric mean 2.00× against the fastest peer, 1 lost",
        "float32 with out=, 1 case: geometric mean 1.50× the time of a copy",
        "lost: sum 128x768 float32, 0.50× against onnxruntime",
        "off the floor: sum 8192x5120 float32 out=, 1.50× a copy",
    ]


def test_mostly_loose_intervals_earn_a_warning():
    tight = Row("a", Verdict.FASTER, ratio=Ratio(0.5, 0.49, 0.51))
    loose = Row("b", Verdict.INCONCLUSIVE, ratio=Ratio(1, 0.5, 2))
    assert not list(noise_warning([tight, tight, loose]))
    assert "2 of 3 speed-ups" in next(noise_warning([tight, loose, loose]))
