from dataclasses import replace

import numpy as np
import pytest

from fused.perf import analyse, load
from fused.perf.regressions.attribution import Confidence
from fused.perf.regressions.grouping import group
from tests.perf.samples import DAY_MS, START_MS, asv_history, noisy, write

SLOWER = noisy(steps=[(20, 1.3)])


def findings(folder):
    return [
        (finding.order, finding.worse, finding.cause, finding.state, len(finding.changes))
        for finding in analyse(load(folder)).findings
    ]


def test_cases_that_move_at_one_commit_are_one_regression(tmp_path):
    series = {"time_a": noisy(steps=[(20, 1.1)], seed=1), "time_b": SLOWER, "time_c": noisy()}
    analysis = analyse(load(asv_history(tmp_path, series)))
    (finding,) = analysis.regressions
    assert (finding.since, finding.order, finding.until, finding.confidence) == (19, 20, 20, "high")
    frame = analysis.to_frame()
    assert frame["name"].tolist() == ["time_b", "time_a"]
    assert frame["change"].tolist() == pytest.approx([0.3, 0.1], abs=0.01)
    assert len(analyse(analysis.table, min_effect=0.2).to_frame()) == 1


def test_a_doubtful_change_does_not_give_a_finding_its_figure(tmp_path):
    series = {"time_a": noisy(steps=[(20, 1.1)], seed=1), "time_b": SLOWER}
    analysis = analyse(load(asv_history(tmp_path, series)))
    large, small = analysis.regressions[0].changes
    (finding,) = group([replace(large, confidence=Confidence.LOW), small], analysis.histories)
    assert [change.name for change in finding.changes] == ["time_a", "time_b"]


@pytest.mark.parametrize(("back", "state"), [(1 / 1.3, "recovered"), (0.9, "open")])
def test_recovery_has_to_be_nearly_whole(tmp_path, back, state):
    asv_history(tmp_path, {"time_a": noisy(60, [(20, 1.3), (40, back)])})
    assert (20, True, "commit", state, 1) in findings(tmp_path)


def test_a_falling_rate_is_the_regression(tmp_path):
    asv_history(tmp_path, {"track_a": noisy(steps=[(20, 0.5)])})
    write(tmp_path / "benchmarks.json", {"version": 2, "track_a": {"unit": "tokens/s"}})
    assert findings(tmp_path) == [(20, True, "commit", "open", 1)]


@pytest.mark.parametrize(
    ("new", "cause", "detail"),
    [
        ({"machine": "new"}, "machine", "machine box → new"),
        ({"params": {"machine": "box", "cpu": "B"}}, "machine", "cpu A → B"),
        ({"requirements": {"torch": "2"}, "env": "t2"}, "dependency", "torch 1 → 2"),
    ],
)
@pytest.mark.parametrize("when", [8, 20])
def test_a_new_set_up_explains_only_a_step_that_it_coincides_with(
    tmp_path, new, cause, detail, when
):
    old = {"requirements": {"torch": "1"}} | (
        {"params": {"machine": "box", "cpu": "A"}} if "params" in new else {}
    )
    asv_history(tmp_path, {"time_a": SLOWER}, lambda n: old | new if n >= when else old)
    (finding,) = analyse(load(tmp_path)).findings
    expected = (cause, detail) if when == 20 else ("commit", "")
    assert (finding.cause, finding.changes[0].detail) == expected


def test_a_version_stored_as_a_benchmark_is_a_dependency_and_never_a_regression(tmp_path):
    asv_history(tmp_path, {"time_a": SLOWER, "track_version_torch": [21200] * 20 + [31300] * 20})
    assert findings(tmp_path) == [(20, True, "dependency", "open", 1)]


def test_an_edited_benchmark_is_not_blamed_on_the_commit(tmp_path):
    asv_history(tmp_path, {"time_a": SLOWER}, row=lambda n: {"version": str(n >= 20)})
    assert findings(tmp_path) == [(20, True, "benchmark", "open", 1)]


def test_a_new_host_name_for_every_run_is_one_history_and_no_excuse(tmp_path):
    asv_history(tmp_path, {"time_a": SLOWER}, lambda n: {"machine": f"runner-{n}"})
    assert findings(tmp_path) == [(20, True, "commit", "open", 1)]


@pytest.mark.parametrize("other", [{"machine": "slow"}, {"env": "py3.9"}])
def test_set_ups_that_run_side_by_side_are_separate_histories(tmp_path, other):
    asv_history(tmp_path, {"time_a": noisy()})
    asv_history(tmp_path, {"time_a": noisy(level=5)[:30]}, lambda n: other)
    analysis = analyse(load(tmp_path))
    assert (len(analysis.histories), analysis.findings) == (2, [])


def test_a_step_that_old_commits_show_when_run_late_belongs_to_the_calendar(tmp_path):
    late = (5, 12)
    values = [value * 1.3 if n in late else value for n, value in enumerate(SLOWER)]

    def started(n):
        return {"started": START_MS + DAY_MS * (50 if n in late else n)}

    asv_history(tmp_path, {"time_a": values}, row=started)
    assert findings(tmp_path) == [(20, True, "calendar", "open", 1)]


def test_measuring_commits_out_of_order_does_not_excuse_them(tmp_path):
    asv_history(
        tmp_path, {"time_a": SLOWER}, row=lambda n: {"started": START_MS + n * 7 % 40 * DAY_MS}
    )
    assert findings(tmp_path) == [(20, True, "commit", "open", 1)]


@pytest.mark.parametrize(
    ("own", "control", "causes"),
    [(1.3, 1.3, ["controls"]), (1.3, 1, ["commit"]), (1.5, 1.2, ["commit"]), (1, 0.7, [])],
)
def test_a_shift_that_the_control_shares(tmp_path, own, control, causes):
    pairs = zip(noisy(steps=[(20, own)]), noisy(steps=[(20, control)], seed=1), strict=True)
    asv_history(tmp_path, {"time_a": list(pairs)})
    assert [finding[2] for finding in findings(tmp_path)] == causes


def test_the_control_reveals_a_step_that_the_machines_noise_hides(tmp_path):
    machine = np.array(noisy(80, noise=0.08, seed=2, level=1))
    own, control = machine * noisy(80, [(40, 1.06)]), machine * noisy(80, seed=1)
    assert findings(asv_history(tmp_path / "alone", {"time_a": own.tolist()})) == []
    asv_history(tmp_path / "paired", {"time_a": list(zip(own, control, strict=True))})
    assert findings(tmp_path / "paired") == [(40, True, "commit", "open", 1)]


def test_failures_fresh_suspects_and_retired_cases(tmp_path):
    series = {
        "time_broken": [*noisy(57), None, None, None],
        "time_fresh": noisy(60, [(59, 1.5)]),
        "time_gone": SLOWER,
    }
    analysis = analyse(load(asv_history(tmp_path, series)))
    assert [(each.name, each.order) for each in analysis.failures] == [("time_broken", 57)]
    assert [(each.name, each.order) for each in analysis.suspects] == [("time_fresh", 59)]
    assert ([each.state for each in analysis.findings], analysis.regressions) == (["retired"], [])


def test_flat_noisy_histories_raise_no_alarm(tmp_path):
    series = {f"time_{seed}": noisy(30, noise=0.03, seed=seed) for seed in range(200)}
    analysis = analyse(load(asv_history(tmp_path, series)))
    assert len(analysis.findings) + len(analysis.suspects) <= 2
