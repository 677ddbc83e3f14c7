import math

import pytest

from fused.perf import load
from fused.perf.comparison.comparison import Comparison
from fused.perf.comparison.model import Kind, Memory, Row, Side, Verdict
from fused.perf.comparison.rows import paired_row
from tests.perf.samples import asv_file, asv_row, pytest_file, write


def columns(table, *names):
    chosen = table[list(names)].astype(object)
    return chosen.where(chosen.notna(), None).to_numpy().tolist()


def test_asv_grid_runs_last_parameter_fastest_and_keeps_failures_apart_from_skips(tmp_path):
    index = {"version": 2, "m.time_a": {"param_names": ["n", "kind"], "unit": "seconds"}}
    write(tmp_path / "benchmarks.json", index)
    row = [[1.0, None, math.nan, math.inf], [["10", "20"], ["'x'", "<class 'bool'>"]]]
    file = write(tmp_path / "box/a.json", asv_file({"m.time_a": row}))
    for source in (tmp_path, file.parent, file):
        assert columns(load(source), "n", "kind", "value", "status", "name") == [
            [10, "x", 1.0, "ok", "m.time_a(10, x)"],
            [10, "<class 'bool'>", None, "failed", "m.time_a(10, <class 'bool'>)"],
            [20, "x", None, "skipped", "m.time_a(20, x)"],
            [20, "<class 'bool'>", None, "failed", "m.time_a(20, <class 'bool'>)"],
        ]


def test_asv_uses_each_files_own_grid_and_fails_every_case_of_a_null(tmp_path):
    write(tmp_path / "box/a.json", asv_file({"time_a": [[1, 2], [["1", "2"]]]}, 0))
    write(tmp_path / "box/b.json", asv_file({"time_a": [[3], [["2"]]]}, 1))
    write(tmp_path / "box/c.json", asv_file({"time_a": [None, [["1", "2"]]]}, 2))
    expected = [[1, 1.0], [2, 2.0], [2, 3.0], [1, None], [2, None]]
    assert columns(load(tmp_path), "param1", "value") == expected


def test_asv_format_1(tmp_path):
    results = {
        "time_bare": 2,
        "time_null": None,
        "mem_grid": {"result": [5, 6], "params": [["u'a'", "u'b'"]]},
        "track_stats": {"result": 3, "stats": [{"q_25": 2.5, "q_75": 3.5}], "samples": [[2, 3, 4]]},
    }
    document = {"commit_hash": "abc", "params": {"machine": "old"}, "python": "2.7", "version": 1}
    document |= {"results": results, "requirements": {"numpy": "1.8"}}
    table = load(write(tmp_path / "a.json", document))
    assert columns(table, "name", "value", "unit", "q25", "samples") == [
        ["time_bare", 2.0, "seconds", None, None],
        ["time_null", None, "seconds", None, None],
        ["mem_grid(a)", 5.0, "bytes", None, None],
        ["mem_grid(b)", 6.0, "bytes", None, None],
        ["track_stats", 3.0, "unit", 2.5, [2, 3, 4]],
    ]
    assert set(table["environment"]) == {"py2.7-numpy1.8"}


def test_asv_units_become_base_units(tmp_path):
    units = {"track_ms": "ms", "track_mib": "MiB", "track_rate": "items/s"}
    write(tmp_path / "benchmarks.json", {"version": 2} | {k: {"unit": u} for k, u in units.items()})
    row = [*asv_row([2.0]), [1], [1], [[1.0, 3.0]]]
    write(tmp_path / "box/a.json", asv_file(dict.fromkeys(units, row)))
    assert columns(load(tmp_path), "value", "unit", "samples", "higher_is_better") == [
        [0.002, "seconds", [0.001, 0.003], False],
        [2.0 * 2**20, "bytes", [2**20, 3 * 2**20], False],
        [2.0, "items/s", [1.0, 3.0], True],
    ]


def test_parameters_are_never_evaluated_and_never_replace_a_column(tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    write(tmp_path / "benchmarks.json", {"version": 2, "time_a": {"param_names": ["value"]}})
    grid = [[code, "<function f at 0x7f01>", "<function f at 0x7f02>"]]
    write(tmp_path / "box/a.json", asv_file({"time_a": [[1, 2, 3], grid]}))
    expected = [[1.0, code], [2.0, "<function f>"], [3.0, "<function f> #2"]]
    assert columns(load(tmp_path), "value", "param_value") == expected
    assert not (tmp_path / "ran").exists()


def test_a_value_that_is_no_number_fails_only_its_own_row(tmp_path):
    file = write(tmp_path / "a.json", asv_file({"track_a": [[{"x": 1}]], "track_b": [[4]]}))
    assert columns(load(file), "value", "status") == [[None, "failed"], [4.0, "ok"]]


def test_pytest_benchmark_runs_of_a_dirty_tree_stay_apart(tmp_path):
    write(tmp_path / "z.json", pytest_file({"t.py::test_a": 1.0}, dirty=True, day=1))
    second = pytest_file({"t.py::test_a": 2.0}, dirty=True, day=2)
    second["benchmarks"][0]["params"] = {"rows": 5}
    second["benchmarks"][0]["stats"]["data"] = [1.9, 2.1]
    write(tmp_path / "benchmarks.json", second)
    assert columns(load(tmp_path), "benchmark", "value", "revision", "rows", "samples") == [
        ["t.py::test_a", 1.0, "cccccccc+", None, None],
        ["t.py::test_a", 2.0, "cccccccc+ (2)", 5, [1.9, 2.1]],
    ]


def test_google_benchmark(tmp_path):
    def entry(name, time, **fields):
        return {"name": name, "real_time": time, "cpu_time": time, "time_unit": "ms", **fields}

    entries = [
        *(entry("BM_a/8/threads:2", time, items=time) for time in (1, 2, 6)),
        entry("BM_a/8/threads:2_mean", 3),
        entry("BM_a/8/threads:2_stddev", 1),
        entry("BM_running_mean", 5, time_unit="us"),
        entry(
            "BM_only_median", 7, run_name="BM_only", run_type="aggregate", aggregate_name="median"
        ),
        {"name": "BM_a_BigO", "big_o": "N"},
        {"name": "BM_broken", "error_occurred": True},
        entry("BM_skipped", 0, skipped=True),
    ]
    table = load(write(tmp_path / "g.json", {"context": {}, "benchmarks": entries}))
    table["value"] = table["value"].round(9)
    assert columns(table, "name", "value", "status", "arg1", "threads", "items") == [
        ["BM_a/8/threads:2", 0.002, "ok", 8, 2, 2.0],
        ["BM_running_mean", 5e-6, "ok", None, None, None],
        ["BM_only", 0.007, "ok", None, None, None],
        ["BM_broken", None, "failed", None, None, None],
        ["BM_skipped", None, "skipped", None, None, None],
    ]
    assert table["samples"][0] == [0.001, 0.002, 0.006]


def test_hyperfine(tmp_path):
    results = [
        {
            "command": "make -j 2",
            "times": [1, 2, 9],
            "exit_codes": [0] * 3,
            "parameters": {"j": "2"},
        },
        {"command": "false", "times": [0.1], "exit_codes": [1]},
    ]
    table = load(write(tmp_path / "h.json", {"results": results}))
    assert columns(table, "name", "value", "status", "j", "commit") == [
        ["make -j 2", 2.0, "ok", 2, None],
        ["false", None, "failed", None, None],
    ]


def test_pyperf_leaves_warm_ups_out(tmp_path):
    runs = [{"warmups": [[1, 99.0]]}, {"values": [1.0, 2.0]}, {"values": [3.0]}]
    benchmarks = [{"runs": runs}, {"runs": runs, "metadata": {"name": "rss", "unit": "byte"}}]
    about = {"name": "telco", "hostname": "selma"}
    file = write(
        tmp_path / "p.json", {"version": "1.0", "metadata": about, "benchmarks": benchmarks}
    )
    assert columns(load(file), "name", "value", "unit", "samples", "machine") == [
        ["telco", 2.0, "seconds", [1.0, 2.0, 3.0], "selma"],
        ["rss", 2.0, "bytes", [1.0, 2.0, 3.0], "selma"],
    ]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (Kind.IMPLEMENTATIONS, [["gelu [new]", 1.0, "b", 8.0], ["gelu [old]", 2.0, "b", 16.0]]),
        (Kind.REVISIONS, [["gelu", 2.0, "a", 16.0], ["gelu", 1.0, "b", 8.0]]),
    ],
)
def test_our_own_json(tmp_path, kind, expected):
    times = {"before": [[2.0]] * 3, "after": [[1.0]] * 3}
    row = paired_row("gelu", times, memory={"before": Memory(16, 2), "after": Memory(8, 1)})
    comparison = Comparison(
        kind, Side("old", "a"), Side("new", "b"), (row, Row("x", Verdict.FAILED))
    )
    (tmp_path / "c.json").write_text(comparison.to_json())
    table = load(tmp_path)
    assert (
        columns(table.query("status == 'ok'"), "name", "value", "commit", "peak_bytes") == expected
    )
    assert (table["status"] == "failed").sum() == 2


def test_asv_files_of_bare_numbers_keep_each_value_with_its_name(tmp_path):
    for number, results in enumerate([{"a": 1, "b": 2}, {"b": 3, "a": None}, {"a": 5, "b": 6}]):
        write(tmp_path / f"{number}.json", {"commit_hash": str(number), "results": results})
    expected = [["a", 1], ["b", 2], ["b", 3], ["a", None], ["a", 5], ["b", 6]]
    assert columns(load(tmp_path), "name", "value") == expected
