import pytest
import torch

from fused.benchmarks.case import EAGER, FUSED, Case, Implementation, Mode, PreparedStream
from fused.harness.runner import run_cases


def run(sides, peers=None, exact=None, rounded_anew=None):
    requests = [{"x": torch.ones(size)} for size in range(2, 22)]
    stream = PreparedStream(
        {name: lambda call=call: Implementation(call) for name, call in sides.items()},
        peers or {},
        [{"x": torch.ones(1)}],
        requests,
        exact and (lambda: Implementation(exact)),
        rounded_anew and (lambda: Implementation(rounded_anew)),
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
    assert "wrong did not run: output 0 has -1" in row.peers[0].note


def test_a_wrong_answer_late_in_the_stream_fails_the_row():
    row = run({EAGER: lambda x: x, FUSED: lambda x: -x if len(x) == 20 else x})
    assert (row.verdict, row.ratio) == ("failed", None)


def error_at(length, error):
    return lambda x: x + error * (len(x) == length)


@pytest.mark.parametrize(
    ("ours", "eager", "rounded_anew", "fails"),
    [
        (error_at(5, 5e-4), error_at(5, 0), error_at(5, 0), True),
        (error_at(5, 9e-4), error_at(5, 1e-4), error_at(5, 4e-4), True),
        (error_at(5, 5e-4), error_at(6, 5e-4), error_at(6, 5e-4), True),  # on another request
        (error_at(1, 5e-4), error_at(1, 0), error_at(1, 0), True),  # in the warm-up
        (error_at(5, 5e-4), error_at(5, 0), error_at(5, -4e-4), False),  # Eager was lucky.
        (error_at(5, 0), error_at(5, 5e-4), error_at(5, 0), False),
    ],
)
def test_a_difference_from_eager_must_be_what_rounding_gives(ours, eager, rounded_anew, fails):
    row = run({EAGER: eager, FUSED: ours}, exact=lambda x: x.double(), rounded_anew=rounded_anew)
    assert (row.verdict == "failed") == fails
