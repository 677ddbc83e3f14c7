import pytest
import torch

from fused.benchmarks.case import EAGER, FUSED, Case, Implementation, Mode, PreparedStream
from fused.harness.runner import run_cases


def run(sides, peers=None, exact=None):
    requests = [{"x": torch.ones(size)} for size in range(2, 22)]
    stream = PreparedStream(
        {name: lambda call=call: Implementation(call) for name, call in sides.items()},
        peers or {},
        [{"x": torch.ones(1)}],
        requests,
        exact and (lambda: Implementation(exact)),
    )
    case = Case("stream", (20,), "float32", Mode.FORWARD, frozenset(), lambda *_: stream)
    (row,) = run_cases([case], torch.device("cpu"), peers=True, seconds=0).rows
    return row


def test_each_side_sees_each_request_once():
    seen = {EAGER: [], FUSED: []}
    sides = {name: lambda x, name=name: seen[name].append(len(x)) or x for name in seen}
    row = run(sides, {"wrong": lambda: Implementation(lambda x: -x)})
    assert seen[EAGER] == seen[FUSED] == list(range(1, 22))
    assert row.ratio
    assert "median, p99 and total: eager" in row.note
    assert "wrong: output 0 has -1" in row.peers[0].note


def test_a_wrong_answer_late_in_the_stream_fails_the_row():
    row = run({EAGER: lambda x: x, FUSED: lambda x: -x if len(x) == 20 else x})
    assert (row.verdict, row.ratio) == ("failed", None)


@pytest.mark.parametrize(
    ("eagers_error", "our_error", "fails"),
    [(0, 5e-4, True), (1e-4, 9e-4, True), (4e-4, -4e-4, False), (5e-4, 0, False)],
)
def test_float64_settles_a_difference_from_eager(eagers_error, our_error, fails):
    sides = {EAGER: lambda x: x + eagers_error, FUSED: lambda x: x + our_error}
    assert (run(sides, exact=lambda x: x.double()).verdict == "failed") == fails
