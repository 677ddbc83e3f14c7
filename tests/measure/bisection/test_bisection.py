import json

import pytest

from fused.errors import UsageError
from fused.measure.bisection import render
from fused.measure.bisection.culprit import Unsplit
from fused.measure.bisection.outcome import bisect
from tests.measure.simulation import SimulatedPool


def run(world, good=None, budget=None, bench=(), pool=None, faster=False, **options):
    pool = pool or SimulatedPool(world, **options)
    return bisect(
        world.project.repo,
        good or world.root,
        world.head,
        pool.comparer(budget),
        bench,
        faster=faster,
    )


def named(bisection):
    assert not any(culprit.unsplit for culprit in bisection.culprits)
    return {culprit.bad.hash: set(culprit.cases) for culprit in bisection.culprits}


@pytest.mark.parametrize("place", [0, 1, 31, 32, 63])
def test_one_slow_commit_among_64(world, place):
    commits = world.grow(64, {place: {"add": 1.05}})
    bisection = run(world)
    assert named(bisection) == {commits[place]: {"add"}}
    assert bisection.exit_status == 1
    assert bisection.comparisons <= 10
    ratio = bisection.culprits[0].comparison.rows[0].ratio
    assert 1.025 < ratio.low < 1.05 < ratio.high < 1.075


def test_the_log_says_within_what_a_probe_is_unchanged(world):
    commits = world.grow(2, {})
    probe = SimulatedPool(world).comparer(None).compare(*commits, ["add"], min_effect=0.125)
    assert " unchanged within 12%: " in render.describe_comparison(probe)


def test_heavy_noise_costs_time_and_never_blames_the_innocent(world):
    culprit = world.grow(64, {40: {"add": 1.05}})[40]
    pools = [SimulatedPool(world, seed, noise=0.05) for seed in range(20)]
    found = [named(run(world, bench=["add"], pool=pool)) for pool in pools]
    assert all(each in ({}, {culprit: {"add"}}) for each in found)
    assert sum(map(bool, found)) >= 18
    assert any(pairing.budget for pool in pools for pairing in pool.pairings)


@pytest.mark.parametrize("factors", [{}, {"add": 0.8}])
def test_ends_that_are_no_worse(world, factors):
    world.grow(8, {3: factors})
    bisection = run(world)
    assert (bisection.exit_status, bisection.comparisons, bisection.culprits) == (0, 1, ())


@pytest.mark.parametrize(
    "plants",
    [
        {5: {"add": 1.05}, 25: {"add": 1.05}},
        {5: {"add": 1.04}, 6: {"add": 1.5}},
        {5: {"add": 1.05}, 12: {"peak": 1.5}, 25: {"norm": 3, "peak": 1.01}},
    ],
)
def test_separate_regressions(world, plants):
    commits = world.grow(32, plants)
    assert named(run(world)) == {commits[i]: set(cases) for i, cases in plants.items()}


def test_a_speed_up_is_not_blamed(world):
    commits = world.grow(32, {5: {"add": 0.9}, 20: {"add": 1.3}})
    assert named(run(world)) == {commits[20]: {"add"}}


def test_a_wrong_turn_is_undone(world):
    commits = world.grow(32, {3: {"add": 1.05}})
    pool = SimulatedPool(world)
    lies = {commits[15]}

    def value(commit, case):
        lying = commit in lies and len(pool.pairings) == 2
        return world.value(world.root if lying else commit, case)

    pool.value = value
    assert named(run(world, pool=pool)) == {commits[3]: {"add"}}
    assert pool.pairings[1].head in lies


def test_broken_commits_are_stepped_over(world):
    commits = world.grow(32, {i: {"broken": True} for i in range(8, 22)} | {25: {"add": 1.1}})
    assert named(run(world)) == {commits[25]: {"add"}}


def test_a_culprit_among_broken_commits_is_a_range(world):
    commits = world.grow(16, {7: {"broken": True}, 8: {"broken": True, "add": 1.1}})
    [culprit] = run(world).culprits
    assert (culprit.good.hash, culprit.bad.hash) == (commits[6], commits[9])
    assert (culprit.unsplit, culprit.commits) == (Unsplit.BROKEN, 3)


def test_a_case_that_fails_at_anothers_culprit(world):
    commits = world.grow(16, {4: {"peak": 2, "broken": ["add"]}, 11: {"add": 1.1}})
    assert named(run(world)) == {commits[4]: {"peak"}, commits[11]: {"add"}}


def test_gradual_change_blames_no_commit(world):
    world.grow(40, add=1.003)
    bisection = run(world)
    [culprit] = bisection.culprits
    assert (culprit.unsplit, culprit.commits, bisection.exit_status) == (Unsplit.GRADUAL, 40, 1)
    assert bisection.comparisons < 45


def test_out_of_time_gives_the_range_so_far(world):
    commits = world.grow(64, {20: {"add": 1.1}})
    pool = SimulatedPool(world)
    bisection = run(world, budget=22, bench=["add"], pool=pool)
    [culprit] = bisection.culprits
    assert culprit.unsplit is Unsplit.OUT_OF_TIME
    assert commits.index(culprit.good.hash) < 20 <= commits.index(culprit.bad.hash)
    assert pool.now <= 22


@pytest.mark.parametrize("budget", range(30, 120, 15))
def test_out_of_time_after_a_doubtful_step_keeps_the_range_that_was_proved(world, budget):
    commits = world.grow(8, {0: {"add": 1.03}, 1: {"add": 1.03}})
    pool = SimulatedPool(world, noise=0.001)
    pool.erratic[commits[0]] = 500
    [culprit] = run(world, budget=budget, bench=["add"], pool=pool).culprits
    assert culprit.unsplit is Unsplit.OUT_OF_TIME
    assert (culprit.good.hash, culprit.bad.hash) == (world.root, commits[1])


def test_speed_ups_are_found_when_asked_for_and_are_no_regression(world):
    commits = world.grow(32, {5: {"add": 0.9}, 12: {"norm": 1.2}, 25: {"add": 0.8}})
    bisection = run(world, faster=True)
    assert named(bisection) == {commits[5]: {"add"}, commits[25]: {"add"}}
    assert (bisection.exit_status, bisection.summary[:11]) == (0, "2 speed-ups")
    none = run(world, bench=["norm"], faster=True)
    assert (none.exit_status, none.summary[:31]) == (0, "No speed-up: nothing got better")
    assert "--faster" in run(world, bench=["add"]).notes[0]


def test_a_culprit_inside_a_merged_branch(world):
    fork = world.grow(4)[-1]
    slow = world.commit(side := world.commit(fork, subject="Side"), add=1.1)
    world.head = fork
    early = world.commit(add=1.1)
    # The branch takes in the main line, and its regression, before it is merged.
    tip = world.commit(world.commit(slow, early))
    merge = world.commit(world.commit(), tip)
    world.grow(3)
    bisection = run(world)
    assert named(bisection) == {early: {"add"}, slow: {"add"}}
    assert [c.merge and c.merge.hash for c in bisection.culprits if c.good.hash == side] == [merge]
    assert named(run(world, good=tip)) == {}


def test_a_merge_that_is_slow_by_itself(world):
    side = world.commit(world.root, subject="Side")
    world.head = world.root
    merge = world.commit(world.commit(), side, add=1.1)
    assert named(run(world)) == named(run(world, good=side)) == {merge: {"add"}}


def test_good_on_another_branch(world):
    other = world.commit()
    world.head = world.root
    commits = world.grow(4, {2: {"add": 1.1}})
    bisection = run(world, good=other)
    assert named(bisection) == {commits[2]: {"add"}}
    assert "not an ancestor" in bisection.notes[0]


def test_wrong_ends(world):
    newer = world.commit()
    with pytest.raises(UsageError, match="same commit"):
        run(world, good=newer)
    world.head = world.root
    with pytest.raises(UsageError, match="comes first"):
        run(world, good=newer)


def test_a_broken_end_is_no_verdict(world):
    world.grow(4, {3: {"broken": True}})
    assert run(world).exit_status == 3


def test_the_last_lines_name_the_commit_and_subjects_stay_text(world):
    slow = world.commit(subject="<b>Slow</b> \x1b[31m @everyone", add=1.1)
    bisection = run(world)
    *_, title, effect = render.to_text(bisection).splitlines()
    assert title == rf"{slow[:8]} <b>Slow</b> \x1b[31m @everyone"
    assert effect.startswith("  add: +")
    assert "%, +" in effect
    assert not {"<b>", "@everyone"} & {*render.to_markdown(bisection).replace("Slow", " ").split()}
    assert json.loads(render.to_json(bisection))["culprits"][0]["commit"] == slow
