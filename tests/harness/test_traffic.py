import torch

from fused.benchmarks.case import EAGER, FUSED, Case, Implementation, Mode, PreparedStream
from fused.harness.runner import run_cases


def run(sides, peers=None):
    requests = [{"x": torch.ones(size)} for size in range(2, 22)]
    stream = PreparedStream(
        {name: lambda call=call: Implementation(call) for name, call in sides.items()},
        peers or {},
        [{"x": torch.ones(1)}],
        requests,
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
