"""Runs the op cases that tests/bench does not, with few rows: tests/ops covers large sizes."""

from dataclasses import replace

import pytest

from fused.benchmarks.case import FUSED
from fused.benchmarks.cases.norms import ADD_LAYER_NORM
from fused.benchmarks.catalogue import all_cases, select, tracked
from fused.benchmarks.check import WrongOutputError, checked_call
from fused.benchmarks.memory import MemoryUse, probe_memory
from fused.benchmarks.process import CPU, measuring_with
from fused.harness.case_races import case_row
from tests.marks import exhaustive_unless

# Whole models and graphs have no rows to drop, and some download their weights.
OP_GROUPS = {"sweep", "floor", "paddle", "crossover", "sparse"}
UNTRACKED = [case for case in all_cases() if case.groups & OP_GROUPS and case not in tracked()]


def shrunk(case):
    rows, *rest = case.shape
    return replace(case, shape=(min(rows, 5 if rest else 5000), *rest))


@pytest.mark.parametrize(
    "case",
    exhaustive_unless(lambda case: "float16" not in case.name.split(), UNTRACKED),
    ids=lambda case: case.name,
)
def test_every_entrant_agrees(untimed, case):
    with measuring_with(threads=2):
        row = case_row(shrunk(case), CPU, peers=False, seconds=0)
    wanted = "not checked" if case.shape == (1, 1) else "agrees"  # One class is always certain.
    assert {each.check for each in (row, *row.peers)} == {wanted}, row.note


@pytest.mark.parametrize("case", select("floor float32"), ids=lambda case: case.name)
def test_neither_side_of_a_floor_case_allocates(case):
    for name in (FUSED, case.baseline):
        assert probe_memory(checked_call(shrunk(case), name, CPU)) == MemoryUse(0, 0)


def test_asv_times_and_checks_the_gradients_too():
    (case,) = select("add_layer_norm 128x768 float32 +backward")
    shapes = [tuple(each.shape) for each in checked_call(case, FUSED, CPU)()]
    assert shapes == [(128, 768)] * 3 + [(768,)] * 2

    def without_the_weights_gradient(ops, x, residual, weight, bias):
        return ADD_LAYER_NORM.fused(ops, x, residual, weight.detach() + 0 * weight, bias)

    wrong = replace(ADD_LAYER_NORM, fused=without_the_weights_gradient)
    with pytest.raises(WrongOutputError, match="output 3"):
        checked_call(replace(case, prepare=wrong.prepare), FUSED, CPU)


def test_the_nine_op_gelu_becomes_one_allocation():
    (case,) = select("nine_op_gelu 128x3072")
    assert probe_memory(checked_call(case, "eager", CPU)).allocations >= 9
    assert probe_memory(checked_call(case, FUSED, CPU)) == MemoryUse(128 * 3072 * 4, 1)


def test_bytes_moved_counts_each_input_and_the_output_once():
    (case,) = select("add_layer_norm 128x768 float32")
    assert case.prepare(case, CPU).bytes_moved == 4 * (3 * 128 * 768 + 2 * 768)
