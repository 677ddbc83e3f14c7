"""Drills of whether the right commit is named, on real timings."""

import json
import random
import re
import statistics
import sys
import time
from typing import Any

from tools.drills.scratch import Scratch

# A rougher history than the default, which makes the drill quicker and no easier.
_NIGHTLY = ("fused", "nightly", "--processes=2", "--time=0.05")


def nightly(scratch: Scratch, chance: random.Random) -> bool:
    """Forty commits, with a 5% slowdown, more memory, a speed-up and a broken one among them."""
    first = scratch.run(*_NIGHTLY)
    print(f"first night: exit {first.returncode}, {scratch.night()['summary']}")
    plants: dict[str, dict[str, Any]] = {
        "Do 5% more in the loop": {"loop": 105},
        "Keep a larger buffer": {"buffer": 1536},
        "Sort a fifth less": {"sort": 80},
        "Break the import": {"broken": True},
    }
    places = dict(zip(chance.sample(range(39), len(plants)), plants, strict=True))
    subjects = [places.get(i, f"Change a comment, {i}") for i in range(40)]
    made = {subject: scratch.commit(subject, **plants.get(subject, {})) for subject in subjects}
    slower, larger, faster, broken = (made[subject] for subject in plants)

    def night(label: str, budget: str) -> tuple[int, dict[str, set[str | None]]]:
        start = time.monotonic()
        done = scratch.run(*_NIGHTLY, "--budget", budget)
        print(done.stderr, file=sys.stderr)
        print(f"\n{label}: exit {done.returncode}, {time.monotonic() - start:.0f} s\n{done.stdout}")
        report, keys = scratch.night(), ("new", "known", "improvements", "broken")
        return done.returncode, {key: {each["commit"] for each in report[key]} for key in keys}

    both = {slower, larger}
    alert = {"new": both, "known": set(), "improvements": {faster}, "broken": {broken}}
    calm = {"new": set(), "known": both, "improvements": set(), "broken": set()}
    seen = [night("40 new commits", "4m"), night("no new commit", "1m")]
    scratch.commit("Change one more comment")
    seen.append(night("one harmless commit", "1m"))
    return first.returncode == 0 and seen == [(1, alert), (0, calm), (0, calm)]


def bisect(scratch: Scratch, chance: random.Random, trials: int) -> bool:
    """One commit of 64 does 5% more work. Both tools get the same commits."""
    for setting_up in (("machine", "--yes"), ("setup",)):
        scratch.run("asv", *setting_up)
    tools = {"fused bisect": _fused_bisect, "asv find": _asv_find}
    outcomes: dict[str, list[tuple[bool, float]]] = {name: [] for name in tools}
    for trial in range(trials):
        case, place = ("loop", "sort", "copy")[trial % 3], chance.randrange(64)
        good = scratch.commit(f"Begin trial {trial}", loop=100, sort=100, copy=100)
        plant: dict[str, Any] = {case: 105}
        commits = [scratch.commit(f"Commit {i}", **plant if i == place else {}) for i in range(64)]
        for name, tool in tools.items():
            start = time.monotonic()
            is_right = tool(scratch, good, f"time_{case}") == [commits[place][:8]]
            outcomes[name].append((is_right, time.monotonic() - start))
            print(f"{name}, {case}: {is_right}, {outcomes[name][-1][1]:.0f} s", file=sys.stderr)
    right = {name: sum(is_right for is_right, _ in each) for name, each in outcomes.items()}
    for name, each in outcomes.items():
        seconds = statistics.median(seconds for _, seconds in each)
        print(f"{name}: {right[name]} of {trials} right, in a median of {seconds:.0f} s")
    return right["fused bisect"] >= 0.9 * trials


def _fused_bisect(scratch: Scratch, good: str, case: str) -> list[str]:
    done = scratch.run("fused", "bisect", good, "HEAD", "-b", case, "--format=json")
    return [(each["commit"] or "a range")[:8] for each in json.loads(done.stdout)["culprits"]]


def _asv_find(scratch: Scratch, good: str, case: str) -> list[str]:
    # Its range leaves out the older end, which has to be measured too.
    done = scratch.run("asv", "find", f"{good}^..HEAD", case)
    if not (found := re.findall(r"Greatest regression found: (\w{8})", done.stdout)):
        raise RuntimeError(f"asv find failed:\n{done.stdout}{done.stderr}")
    return found
