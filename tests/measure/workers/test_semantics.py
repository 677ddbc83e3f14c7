"""One comparison of a suite that uses everything asv offers, and some things that go wrong."""

import sys

import pytest

import fused
from fused.errors import ExitStatus
from fused.perf.comparison.comparison import Comparison
from tests.measure.projects import Repo, rows_of

SUITE = """
import ctypes, functools, os, time
from asv_runner.benchmarks.mark import SkipNotImplemented, skip_for_params

def time_slower(): pkg.spend(pkg.N)
def time_faster(): pkg.spend(10_000 // pkg.N)
def time_same():
    print("chatter")
    pkg.spend(7)
def timeraw_import(): return "import pkg"
def track_rate(): return 1000 / pkg.N
track_rate.unit = "items/s"
def track_score(): return pkg.N
track_score.higher_is_better = True
def track_bytes(): return 10**9 + pkg.N
track_bytes.unit = "bytes"
def track_from_zero(): return pkg.N - 100
def track_samples(): return {"samples": [pkg.N] * 3, "number": 1}
def mem_list(): return [None] * pkg.N

class Peak:
    def setup(self): b"x" * 2**26
    def peakmem_grows(self): b"x" * (2**23 * (pkg.N > 100))
    def peakmem_nothing(self): pass
    def peakmem_child(self):
        os.system(f"python -c 'b\\"x\\" * {2**27 * (pkg.N > 100)}'")

class Consumes:
    def setup(self): self.items = [1]
    def teardown(self): del self.items
    def time_pop(self): pkg.spend(self.items.pop())

class Cached:
    def setup_cache(self):
        with open("made", "a") as file: file.write("x")
        return pkg.N
    def track_value(self, cache): return cache
    def track_runs(self, cache): return os.path.getsize("made")

class FirstCall:
    number, repeat, warmup_time, calls = 1, 1, 0, 0
    def time_cold(self):
        self.calls += 1
        pkg.spend(pkg.N if self.calls == 1 else 1)

class Awaited:
    async def setup(self): self.cost = pkg.N
    async def time_call(self): pkg.spend(self.cost)
    async def track_value(self): return self.cost
@skip_for_params([(2,)])
async def time_decorated(n): pkg.spend(pkg.N)
time_decorated.params = [1]

def track_empty_folder(n): return len(open("scratch", "x").name)
track_empty_folder.params = [1, 2]
def track_forks():
    if not os.fork(): raise SystemExit(3)
    return os.waitstatus_to_exitcode(os.wait()[1])

def track_isolated():
    pkg.touched = getattr(pkg, "touched", 0) + 1
    return pkg.touched
def track_isolated_too(): return track_isolated()

def track_by_name(size): return size
track_by_name.params = pkg.SIZES
def track_odd(value): return len(value) if isinstance(value, frozenset) else 0
track_odd.params = [frozenset("abcd"), functools.partial(lambda: 0)]

class Declines:
    def setup(self): raise NotImplementedError("needs a GPU")
    def time_in_setup(self): pass
def time_declines(): raise SkipNotImplemented("not today")
@skip_for_params([(1,)])
def time_marked(n): pass
time_marked.params = [1]
def track_nan(): return float("nan")

def time_raises(): 1 / (pkg.N == 100)
def time_hidden():
    if pkg.N == 100: raise SkipNotImplemented
    raise KeyError("new")
def time_crashes(): pkg.N == 100 or ctypes.string_at(0)
def time_exits(): os._exit(7)
def time_hangs(): pkg.N == 100 or time.sleep(600)
time_hangs.timeout = 1
def track_none(): pass
def track_impl(impl): return 1
track_impl.params, track_impl.param_names = ["control"], ["impl"]
"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    repo = Repo(tmp_path_factory.mktemp("semantics") / "repo", SUITE)
    repo.write("benchmarks/newer.py", "from pkg import NEW\ndef time_new(): pass")
    repo.write("benchmarks/fatal.py", "import os; os.abort()")
    repo.commit(N=100, SIZES=[1, 2])
    repo.set(N=110, SIZES=[2, 3], NEW=1)
    before = repo.snapshot()
    comparison = fused.compare("main", project=repo.path, bench="^(?!.*timeraw)", budget=600)
    return repo, before, comparison


@pytest.fixture(scope="module")
def rows(compared):
    return rows_of(compared[2])


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("time_slower", "slower"),
        ("time_faster", "faster"),
        ("time_same", "unchanged"),
        ("track_rate", "slower"),
        ("track_score", "faster"),
        ("track_bytes", "slower"),
        ("track_from_zero", "slower"),
        ("track_samples", "slower"),
        ("mem_list", "slower"),
        ("Consumes.time_pop", "unchanged"),
        ("Cached.track_value", "slower"),
        ("FirstCall.time_cold", "slower"),
        ("track_by_name(1)", "removed"),
        ("track_by_name(2)", "unchanged"),
        ("track_by_name(3)", "added"),
        ("track_odd({'a', 'b', 'c', 'd'})", "unchanged"),
        ("track_odd(functools.partial(<function <lambda>>))", "unchanged"),
        ("time_marked(1)", "skipped"),
        ("Awaited.time_call", "slower"),
        ("Awaited.track_value", "slower"),
        ("time_decorated(1)", "slower"),
        ("track_empty_folder(1)", "unchanged"),
        ("track_empty_folder(2)", "unchanged"),
    ],
)
def test_verdict(rows, name, verdict):
    assert rows[name].verdict == verdict


@pytest.mark.parametrize(
    ("name", "verdict", "note", "traceback"),
    [
        ("Declines.time_in_setup", "skipped", "needs a GPU", ""),
        ("time_declines", "skipped", "not today", ""),
        ("track_nan", "skipped", "NaN", ""),
        ("time_raises", "failed", "on working tree: ZeroDivisionError", "in time_raises"),
        ("time_hidden", "failed", "on working tree: KeyError", "in time_hidden"),
        ("time_crashes", "failed", "on working tree: crashed (Segmentation", "in time_crashes"),
        ("time_exits", "failed", "on both sides: exited with status 7", ""),
        ("time_hangs", "failed", "on working tree: timed out after 1 s", "in time_hangs"),
        ("track_none", "failed", "not a number", ""),
        ("newer.time_new", "failed", "on main: ImportError", "newer.py"),
        ("fatal", "failed", "on both sides: crashed", "fatal.py"),
    ],
)
def test_a_case_that_stops_says_where_and_why(rows, name, verdict, note, traceback):
    assert rows[name].verdict == verdict
    assert note in rows[name].note
    assert traceback in rows[name].traceback


def test_values_are_per_call_and_a_clear_case_stops_at_the_first_look(rows):
    row = rows["time_slower"]
    assert (row.base.value, row.head.value) == pytest.approx((100e-6, 110e-6))
    assert row.ratio.estimate == pytest.approx(1.1)
    assert row.replicates == 4


def test_a_forked_child_ends_as_it_meant_to(rows):
    assert rows["track_forks"].head.value == 3


def test_bytes_are_exact(rows):
    assert rows["track_bytes"].exact
    assert rows["track_bytes"].head.value - rows["track_bytes"].base.value == 10


def test_setup_cache_runs_once_a_side(rows):
    assert rows["Cached.track_runs"].head.value == 1


@linux_only
def test_no_case_sees_the_state_of_another(rows):
    assert rows["track_isolated"].head.value == rows["track_isolated_too"].head.value == 1


@linux_only
def test_peak_memory_is_the_calls_own(rows):
    assert rows["Peak.peakmem_nothing"].verdict == "unchanged"
    assert rows["Peak.peakmem_nothing"].head.value < 2**20
    assert rows["Peak.peakmem_child"].verdict == "slower"
    assert rows["Peak.peakmem_grows"].verdict == "slower"
    assert rows["Peak.peakmem_grows"].head.value == pytest.approx(2**23, abs=2**20)


def test_controls_are_left_out_with_a_note(compared, rows):
    assert "track_impl(control)" not in rows
    assert any("Controls" in note for note in compared[2].notes)


def test_a_regression_outranks_the_failures(compared):
    assert compared[2].exit_status == ExitStatus.REGRESSION


def test_the_checkout_and_git_are_untouched(compared):
    repo, before, _ = compared
    assert repo.snapshot() == before


def test_the_loaded_code_is_recorded(compared):
    comparison = Comparison.from_json(compared[2].to_json())
    assert comparison.base.loaded["pkg"].endswith("project/pkg/__init__.py")
    assert comparison.base.loaded != comparison.head.loaded


def test_one_revision_is_measured_with_its_controls_and_raw_timings(compared):
    repo = compared[0]
    result = fused.measure.measure_revision(
        "main", project=repo.path, bench=["timeraw", "_slower", "impl", "exits"], processes=2
    )
    cases = {case.case.name.removeprefix("suite."): case for case in result.cases}
    assert [len(cases[name].samples) for name in ("timeraw_import", "time_slower")] == [2, 2]
    assert cases["time_slower"].samples[1][0] == pytest.approx(100e-6)
    assert cases["track_impl(control)"].samples == [[1], [1]]
    assert cases["time_exits"].status == "failed"
    assert result.benchmarks["suite.track_by_name"]["params"] == [["1", "2"]]
    assert set(result.broken) == {"benchmarks.fatal", "benchmarks.newer"}
