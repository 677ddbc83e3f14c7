import json
from dataclasses import replace

import pytest

from fused.errors import IncompleteError, UsageError
from fused.measure.bisection.culprit import Unsplit
from fused.measure.history.store import Store
from fused.measure.nightly import report
from fused.measure.nightly.accepted import accept, accepted_path
from fused.measure.nightly.checks import NightlyChecks
from fused.measure.nightly.night import Nightly
from fused.measure.nightly.page import to_page
from fused.measure.nightly.publishing import publish
from fused.measure.timing.deadline import OutOfTimeError
from fused.perf.regressions.record import read_accepted
from tests.measure.simulation import SimulatedPool


@pytest.fixture
def pool(world):
    return SimulatedPool(world)


@pytest.fixture
def night(world, pool):
    def run(budget=None, publish=lambda night: None, **options):
        store = Store.of(world.project)
        return Nightly(world.project, store, pool.comparer(budget), world.head).run(
            publish, **options
        )

    return run


def hashes(culprits):
    return [culprit.bad.hash for culprit in culprits]


def test_a_first_run_has_no_baseline(world, pool, night):
    world.grow(3)
    first = night()
    assert (report.headline(first), first.exit_status) == ("No baseline yet", 0)
    assert pool.measured == [world.head]
    again = night()
    assert (report.headline(again), again.exit_status) == ("No new regression", 0)
    assert again.comparisons == 1


def test_a_night_with_nothing_new_tries_only_a_few_cases(world, pool, night, monkeypatch):
    monkeypatch.setattr("fused.measure.nightly.checks._IDLE_CASES", 2)
    night()
    assert night().exit_status == 0
    assert [len(pairing.cases) for pairing in pool.pairings] == [2]


def test_one_alert_then_known_then_fixed(world, night):
    night()
    plants = {7: {"add": 1.05}, 15: {"broken": True}, 22: {"norm": 0.8}, 39: {"peak": 1.5}}
    commits = world.grow(40, plants)
    alert = night()
    assert (hashes(alert.new), alert.exit_status) == ([commits[7], commits[39]], 1)
    assert hashes(alert.improvements) == [commits[22]]
    assert [each.commit.hash for each in alert.broken] == [commits[15]]
    for _ in range(3):
        calm = night()
        assert (hashes(calm.known), calm.exit_status) == (hashes(alert.new), 0)
        world.grow(2)
    world.commit(add=1 / 1.05)
    mended = night()
    assert (hashes(mended.fixed), hashes(mended.known)) == ([commits[7]], [commits[39]])
    relapse = world.commit(add=1.05)
    later = night()
    assert (hashes(later.new), later.fixed) == ([relapse], [])


def test_a_machine_that_changes_speed_raises_no_alert(world, pool, night):
    pool.noise = 0.015
    night()
    dismissed = 0
    for i in range(16):
        pool.weather = lambda commit, speed=1 + 0.3 * (i // 6 % 2): speed
        world.commit()
        tonight = night()
        assert tonight.exit_status == 0
        dismissed += len(tonight.dismissed)
    assert 1 <= dismissed <= 3


def test_drift_is_caught_against_the_anchor_once(world, night):
    night()
    alerts = []
    for _ in range(5):
        world.grow(2, add=1.003)
        alerts += night().new
    assert [(each.unsplit, each.good.hash) for each in alerts] == [(Unsplit.GRADUAL, world.root)]


@pytest.mark.parametrize(("slow", "fast"), [(3, 9), (9, 3)])
def test_a_slowdown_behind_a_speed_up(world, night, slow, fast):
    night()
    commits = world.grow(12, {slow: {"add": 1.06}, fast: {"add": 0.7}})
    assert hashes(night().new) == [commits[slow]]


def test_a_step_in_the_history_is_confirmed_though_the_ends_agree(world, night):
    night()
    commits = world.grow(30, {10: {"add": 1 / 1.3}, 20: {"add": 1.3}})
    assert hashes(night().new) == [commits[20]]


def test_a_regression_reverted_within_the_day_is_no_alert(world, night):
    night()
    world.grow(20, {5: {"add": 1.3}, 12: {"add": 1 / 1.3}})
    assert night().exit_status == 0


def test_accepting(world, night):
    night()
    slow, larger = world.commit(add=1.1), world.commit(peak=2)
    accept(accepted_path(world.project), slow, 'The "exact" erf\\ 🙂')
    tonight = night()
    assert hashes(tonight.new) == [larger]
    assert [(c.bad.hash, why) for c, why in tonight.accepted] == [(slow, 'The "exact" erf\\ 🙂')]
    accept(accepted_path(world.project), larger, "A cache")
    assert night().known == []


@pytest.mark.parametrize(
    "text",
    [
        "version = 2",
        "version = ",
        "version = 1\n[accepted]\ncommit = 'abcdef12'",
        "version = 1\n[[accepted]]\ncommit = 'abcdef12'",
        "version = 1\n[[accepted]]\ncommit = ''\nreason = 'all of them'",
    ],
)
def test_a_faulty_accepted_file(tmp_path, text):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(UsageError, match=r"a\.toml"):
        read_accepted(tmp_path / "a.toml")


def test_an_alert_that_was_never_published_is_raised_again(world, night):
    night()
    slow = world.commit(add=1.1)
    with pytest.raises(ZeroDivisionError):
        night(publish=lambda night: 1 / 0)
    assert hashes(night().new) == [slow]
    assert night().new == []


def test_a_search_that_runs_out_of_time_alerts_again_once_it_names_the_commit(world, pool, night):
    night()
    commits = world.grow(64, {20: {"add": 1.1}})
    start = pool.now
    short = night(budget=55)
    assert pool.now - start <= 55
    assert ([each.unsplit for each in short.new], short.exit_status) == ([Unsplit.OUT_OF_TIME], 1)
    longer = night()
    assert ([str(each.title) for each in longer.new], longer.known) == (
        [f"{commits[20][:8]} Commit 21"],
        [],
    )
    assert "withdrawn" not in report.to_text(longer)
    assert night().exit_status == 0


def test_a_range_that_a_longer_search_does_not_confirm_is_withdrawn_aloud(world, night):
    night()
    commits = world.grow(64, {20: {"add": 1.1}})
    (reported,) = night(budget=55).new
    world.factors[commits[20]] = {}
    longer = night()
    assert (longer.new, longer.known) == ([], [])
    assert f"{reported.good.label}..{reported.bad.label} is withdrawn" in report.to_text(longer)
    assert "withdrawn" not in report.to_text(night())


def test_time_that_the_verdicts_leave_goes_to_the_history(world, pool, night):
    night()
    world.grow(12)
    assert (night(budget=180).measured, len(pool.measured)) == (12, 13)
    commits = world.grow(30)
    [note] = night(budget=180).notes
    lacking = [commit for commit in commits if commit not in pool.measured]
    assert (
        f"lacks {len(lacking)} commits; `fused history {world.parents[lacking[0]][0][:8]}.." in note
    )


def test_a_headline_counts_what_is_unsettled(world, pool, night):
    night()
    world.commit()
    pool.noise = 0.5
    noisy = night()
    assert report.headline(noisy) == "No new regression; 2 cases unsettled"
    assert "Unsettled:" in report.to_text(noisy)
    world.commit()
    assert report.headline(night(bench=["add"])) == "No verdict; 1 case unsettled"


def test_spare_time_settles_a_case_that_looked_flat(world, pool, night):
    night()
    world.commit()
    pool.noise = 0.025
    assert report.headline(night()) == "No new regression"


def test_measuring_nothing_is_incomplete_and_hides_nothing(world, night):
    assert night(budget=1).exit_status == 3
    assert report.headline(night()) == "No baseline yet"
    slow = world.commit(add=1.1)
    assert night(budget=1).exit_status == 3
    assert hashes(night().new) == [slow]


def test_a_broken_tip_is_incomplete_and_what_came_with_it_is_found_later(world, night):
    night()
    world.grow(2)
    world.commit(broken=True, add=1.1)
    broken = night()
    assert (broken.exit_status, broken.new) == (3, [])
    world.commit()
    assert [each.unsplit for each in night().new] == [Unsplit.BROKEN]


def test_a_case_that_failed_last_night_is_compared_with_its_anchor(world, night):
    night()
    world.commit(broken=["add"])
    assert night().exit_status == 3
    world.commit()
    slow = world.commit(add=1.1)
    assert hashes(night().new) == [slow]


def test_since_gives_a_first_run_its_baseline(world, night):
    commits = world.grow(6, {1: {"norm": 1.1}, 4: {"add": 1.1}})
    assert hashes(night(since=commits[2]).new) == [commits[4]]


def test_a_rewritten_branch(world, night):
    night()
    world.grow(3, {1: {"add": 1.1}})
    night()
    world.head = world.root
    commits = world.grow(3, {2: {"add": 1.1}})
    tonight = night()
    assert (hashes(tonight.new), tonight.known) == ([commits[2]], [])


@pytest.mark.parametrize("broken", [(), True])
def test_a_force_push_whose_old_commits_are_gone(world, night, broken):
    shared = world.grow(4, {3: {"broken": broken}})
    lost = world.grow(2)
    night()
    world.head = shared[-1]
    commits = world.grow(3, {1: {"add": 1.1}})
    for commit in lost:
        (world.project.repo / ".git/objects" / commit[:2] / commit[2:]).unlink()
    tonight = night()
    assert (hashes(tonight.new), tonight.exit_status) == ([commits[1]], 1)
    assert tonight.baseline.hash == shared[-2 if broken else -1]
    assert f"rewritten, and no longer has {lost[-1][:8]}" in report.to_text(tonight)


def test_the_charts_show_what_the_paired_runs_found(world, pool, night, tmp_path):
    def charts():
        tonight = night(publish=lambda each: publish(each, tmp_path / "out"))
        return tonight, json.loads((tmp_path / "out/history/report.json").read_text())

    night()
    # The machine slows down for good, and the last commit is 5% slower in one case.
    commits = world.grow(16, {15: {"add": 1.05}})
    pool.weather = lambda commit: 1.3 if commit in commits[8:] else 1
    tonight, shown = charts()
    assert shown["headline"] == "1 benchmark got worse at 1 commit, confirmed"
    ((change,),) = (each["changes"] for each in shown["regressions"])
    assert (change["commit"], change["name"]) == (commits[15], "add")
    assert change["ratio"] == pytest.approx(tonight.new[0].comparison.rows[0].ratio.estimate)
    assert charts()[1]["regressions"] == shown["regressions"]
    world.commit(add=1 / 1.05)
    tonight, shown = charts()
    assert (hashes(tonight.fixed), shown["regressions"]) == ([commits[15]], [])


def test_a_machine_without_the_regression_cannot_call_it_fixed(world, pool, night):
    night()
    slow = world.commit(add=1.1)
    night()
    world.commit()
    pool.machine, pool.value = "other", lambda commit, case: world.value(world.root, case)
    assert hashes(night().known) == [slow]


def test_two_nights_at_once_and_a_damaged_ledger(world, night):
    with pytest.raises(IncompleteError, match="another nightly run"):
        night(publish=lambda _: night())
    (Store.of(world.project).private / "nightly.state").write_text('{"version": 1}')
    with pytest.raises(UsageError, match="damaged"):
        night()


def test_the_report_keeps_text_as_text_and_spares_other_files(world, night, tmp_path):
    night()
    slow = world.commit(subject="<script>alert(1)</script> [x](y) \x1b[2J", add=1.1)
    tonight, folder = night(), tmp_path / "report"
    report.write_night(tonight, folder, to_page(tonight, None, None))
    report.check_output(folder)
    for name in ("index.html", "summary.md"):
        text = (folder / name).read_text()
        assert slow[:8] in text
        assert "&lt;script&gt;" in text
        assert "<script" not in text
    assert "\x1b" not in report.to_text(tonight)
    stored = json.loads((folder / "nightly.json").read_text())
    assert (stored["version"], stored["new"][0]["commit"]) == (1, slow)
    (folder / "index.html").write_text("<h1>Our site</h1>")
    with pytest.raises(UsageError, match="not from an earlier run"):
        report.check_output(folder)


def test_a_culprit_is_profiled_once_and_keeps_its_profile(world, pool):
    def night():
        comparer = replace(pool.comparer(), profiles=True)
        return Nightly(world.project, Store.of(world.project), comparer, world.head).run(id)

    night()
    culprit = world.grow(4, {2: {"add": 1.2}})[2]
    assert "  No profile: it is simulated" in report.to_text(night())
    world.grow(1)
    assert "    - No profile: it is simulated" in report.to_markdown(night())
    assert pool.profiled == [(culprit, ["add"])]


def test_a_step_in_the_history_is_confirmed_before_any_speed_up_is_followed(world, pool, night):
    night()
    commits = world.grow(30, {5: {"norm": 0.5}, 10: {"add": 1 / 1.3}, 20: {"add": 1.3}})
    pool.pairings.clear()
    tonight = night()
    assert (hashes(tonight.new), commits[5] in hashes(tonight.improvements)) == (
        [commits[20]],
        True,
    )
    searched = [each.cases for each in pool.pairings if len(each.cases) == 1]
    assert searched[0] == ("add",)
    assert ("norm",) in searched


def test_a_speed_up_that_found_no_time_is_followed_the_next_night(world, night, monkeypatch):
    def out_of_time(self):
        raise OutOfTimeError

    night()
    commits = world.grow(12, {3: {"add": 1.06}, 4: {"add": 0.7}})
    with monkeypatch.context() as patch:
        patch.setattr(NightlyChecks, "follow_speed_ups", out_of_time)
        assert night().exit_status == 3
    assert hashes(night().new) == [commits[3]]
