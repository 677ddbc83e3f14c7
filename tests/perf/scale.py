"""Times the report, the loader and the step detector at the size of the largest real archives.

Run it as `python -m tests.perf.scale`. It writes 300 MB to a temporary folder.
"""

import json
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from fused.perf import change_points, load
from tests.browser import offline_page
from tests.perf.samples import asv_file, asv_history, hosted, noisy

COMMITS, BENCHMARKS = 2000, 260
GRID = [["10", "100", "1000", "10000", "100000"]]


def write_commit(folder, number, rng):
    results = {}
    for i in range(BENCHMARKS):
        values = rng.uniform(1e-6, 1e-3, 5).tolist()
        stats = [[float(f"{value:.5g}") for value in values]] * 4
        row = [values, GRID, f"{i:064x}", 1_700_000_000_000, 1.25, *stats, [1] * 5, [10] * 5]
        results[f"suite.Case{i}.time_it"] = row
    (folder / f"{number}.json").write_text(json.dumps(asv_file(results, number)))


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def parse(folder):
    for file in folder.iterdir():
        json.loads(file.read_bytes())


def time_loading(folder):
    rng = np.random.default_rng(0)
    written = 0
    for commits in (COMMITS // 4, COMMITS // 2, COMMITS):
        for number in range(written, commits):
            write_commit(folder, number, rng)
        written = commits
        turns = [(seconds(lambda: parse(folder)), seconds(lambda: load(folder))) for _ in range(2)]
        parsing, loading = np.min(turns, axis=0)
        megabytes = sum(file.stat().st_size for file in folder.iterdir()) / 1e6
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3  # kB on Linux
        print(
            f"{megabytes:.0f} MB, {commits * BENCHMARKS * 5:,} values: json {parsing:.2f} s, "
            f"load {loading:.2f} s ({loading / parsing:.1f}x), peak memory {peak:.0f} MB"
        )


def time_report(folder):
    times = hosted(2000, runs=500)
    rng = np.random.default_rng(0)
    for column in range(0, 2000, 2):
        times[rng.integers(500) :, column] *= rng.uniform(0.8, 1.25)
    asv_history(folder, {f"time_{i}": column.tolist() for i, column in enumerate(times.T)})
    command = [sys.executable, "-m", "fused", "report", folder, "-o", folder / "report"]
    taken = seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    time_dashboard(folder / "report/index.html")
    print(
        f"a report of 2,000 benchmarks by 500 commits: {taken:.0f} s, of which "
        f"{used.ru_utime + used.ru_stime:.0f} s on the CPU, and {used.ru_maxrss / 1e3:.0f} MB"
    )


def time_dashboard(path):
    """From navigating to a painted list, and from picking a commit to a painted table."""
    painted = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"

    def until_painted(action):
        return seconds(lambda: (action(), page.evaluate(painted)))

    with offline_page() as page:
        opening = until_painted(lambda: page.goto(path.as_uri()))
        assert page.locator("#list .row").count()
        page.click("nav >> text=Compare two commits")
        picks = [
            until_painted(partial(page.select_option, "#base", index=i)) for i in (9, 250, 499)
        ]
        assert page.input_value("#markdown").count("| time_") > 250
    print(
        f"its page of {path.stat().st_size / 1e6:.0f} MB: usable after {opening:.2f} s, "
        f"and a pick answered in at most {max(picks):.2f} s"
    )


def time_detection():
    rng = np.random.default_rng(0)
    series = [
        noisy(500, [(at, rng.uniform(0.8, 1.25)) for at in rng.integers(500, size=3)], 0.015, seed)
        * rng.choice([1, 1.3], 500, p=[0.8, 0.2])
        for seed in range(10_000)
    ]
    taken = seconds(lambda: [change_points(values) for values in series])
    print(f"10,000 series of 500 commits, with three steps and two speeds: {taken:.0f} s")


if __name__ == "__main__":
    archive = Path(tempfile.mkdtemp())
    try:
        time_report(archive / "report")
        (archive / "large").mkdir()
        time_loading(archive / "large")
    finally:
        shutil.rmtree(archive)
    time_detection()
