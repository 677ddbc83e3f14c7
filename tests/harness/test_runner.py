import itertools
import math
from dataclasses import replace
from functools import partial

import pytest
import torch

import fused
from fused.benchmarks.case import Case, Implementation, Mode, PreparedCase, UnavailableError
from fused.benchmarks.cases.models import DeepAndWide
from fused.benchmarks.catalogue import select, tracked
from fused.benchmarks.process import CPU
from fused.benchmarks.workload import Workload
from fused.errors import ExitStatus
from fused.harness.racing.turns import noise_warning
from fused.harness.runner import run_cases
from fused.harness.summary import summarise
from fused.perf.comparison.model import Peer, Ratio, Row, Verdict
from tests.marks import exhaustive_unless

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


def test_a_nan_gets_no_time_and_the_run_goes_on():
    comparison = run(replace(DOUBLE, fused=lambda ops, x: x * math.nan), DOUBLE)
    failed, fine = comparison.rows
    assert (failed.verdict, failed.head) == (Verdict.FAILED, None)
    assert "fused's result is NaN" in failed.note
    assert (fine.check, fine.head.value > 0) == ("agrees", True)
    assert comparison.exit_status is ExitStatus.INCOMPLETE


def remembering():
    kept = {}
    return lambda ops, x: kept.setdefault(x.data_ptr(), x * 2).clone()


def wrong_later():
    calls = itertools.count()
    return lambda ops, x: x * (2 if next(calls) < 5 else 3)


def writing_once():
    calls = itertools.count()
    return lambda ops, x, out: out if next(calls) else torch.mul(x, 2, out=out)


@pytest.mark.parametrize(
    ("ours", "mode", "words"),
    [
        (remembering(), Mode.FORWARD, "on new values"),
        (wrong_later(), Mode.FORWARD, "fused's result differs"),
        (lambda ops, x: x.mul_(2), Mode.FORWARD, "fused writes to argument 1"),
        (lambda ops, x: x + x.detach(), Mode.BACKWARD, "gradient of bound argument 1 differs"),
        (writing_once(), Mode.OUT, "on new values"),
        (lambda ops, x, out: out, Mode.OUT, "is NaN"),
    ],
)
def test_a_case_is_held_to_the_checks_of_a_race(ours, mode, words):
    cases = replace(DOUBLE, fused=ours).cases("test", [(64,)], mode=mode)
    (row,) = run_cases(cases, CPU, peers=False, seconds=0).rows
    assert (row.verdict, row.head, words in row.note) == (Verdict.FAILED, None, True), row.note


@pytest.mark.parametrize("wrong", [(), ("plain",), ("stage",), ("plain", "fused", "stage")])
def test_a_baseline_that_is_not_eager_is_checked_and_so_is_a_stage(wrong):
    x = torch.arange(1.0, 9)
    sides = {
        name: partial(Implementation, partial(torch.mul, x, 3 if name in wrong else 2))
        for name in ("plain", "fused", "stage")
    }
    prepared = PreparedCase(sides, lambda: [x.double() * 2], 0, 0, stages=("stage",))
    case = Case("own", (8,), "float32", Mode.FORWARD, frozenset(), lambda *_: prepared, "plain")
    (row,) = run_cases([case], CPU, peers=False, seconds=0).rows
    assert row.check == ("differs" if wrong else "agrees")
    assert [peer.floor for peer in row.peers] == ([] if wrong else [True])


@pytest.mark.parametrize(
    "case",
    exhaustive_unless(lambda case: case.workload == "training_step", tracked()),
    ids=lambda case: case.name,
)
def test_the_cases_that_asv_follows_agree_in_a_race(untimed, case):
    (row,) = fused.bench(case.name).rows
    assert row.check == "agrees" or row.verdict is Verdict.SKIPPED, row.note


def test_a_fallback_is_never_timed():
    def in_float64(ops, x):
        return ops.gelu(x.double()).float()

    (row,) = run(replace(DOUBLE, eager=torch.nn.functional.gelu, fused=in_float64)).rows
    assert (row.verdict, row.head) == (Verdict.FAILED, None)
    assert row.note.startswith("gelu")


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
    assert (peers["eager tuned"].check, row.fastest_peer) == ("differs", None)
    assert "ZeroDivisionError" in peers["torch.compile"].note


def test_a_peer_that_is_a_little_less_accurate_is_still_a_rival(untimed, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: lambda x: x * 2.001)
    (row,) = run(DOUBLE, peers=True).rows
    assert (row.fastest_peer.name, row.fastest_peer.check) == ("torch.compile", "agrees")
    assert run(replace(DOUBLE, fused=lambda ops, x: x * 2.001)).rows[0].check == "differs"


def test_a_model_is_optimised_after_its_peers_have_patched_torch(untimed, monkeypatch):
    (case,) = select("deep_and_wide 1x50 float32")
    forward = DeepAndWide.forward

    def patching():
        monkeypatch.setattr(DeepAndWide, "forward", lambda *given: forward(*given))
        raise UnavailableError("it only patches")

    prepared = replace(case.prepare(case, CPU), peers={"patching": patching})
    (row,) = run_cases(
        [replace(case, prepare=lambda *_: prepared)], CPU, peers=True, seconds=0
    ).rows
    assert (row.check, row.head.memory.allocations) == ("agrees", 1)
    assert row.peers[0].note == "patching did not run: it only patches"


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
