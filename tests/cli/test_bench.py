import gzip
import json
from functools import partial

import pytest

from fused.perf.comparison.comparison import Comparison

CASE = "layer_norm 1x768 float32"


@pytest.fixture
def bench(monkeypatch, command, tmp_path):
    monkeypatch.chdir(tmp_path)
    return partial(command, "bench", "--time", "0.001")


def test_the_table_stands_under_a_line_about_the_machine(bench, tmp_path):
    status, out, _ = bench(CASE)
    assert status == 0
    assert "1 thread, torch 2." in out.splitlines()[0]
    assert all(word in out for word in (CASE, "speed-up", "peak", "allocs"))
    assert not list(tmp_path.iterdir())


def test_markdown(bench):
    assert "| case | eager | fused |" in bench(CASE, "--format", "markdown")[1]


def test_json_is_alone_on_standard_output_and_is_what_is_saved(bench, tmp_path):
    _, out, err = bench(CASE, "--format", "json", "--save", "results/bench/")
    (saved,) = (tmp_path / "results" / "bench").iterdir()
    assert saved.read_text() == out
    assert saved.name in err
    assert [row.name for row in Comparison.from_json(out).rows] == [CASE]


def test_a_gzipped_run_opens_again(bench, tmp_path):
    out = bench(CASE, "--format", "json", "--save", "run.json.gz").out
    assert gzip.decompress((tmp_path / "run.json.gz").read_bytes()).decode() == out
    assert Comparison.load("run.json.gz").to_json() == out


@pytest.mark.parametrize("path", ["results/bench/", "results/a.json", "results", "gelu"])
def test_a_path_that_cannot_be_saved_to_stops_the_run_first(bench, tmp_path, path):
    (tmp_path / "results").touch()
    status, out, err = bench(CASE, "--save", path)
    assert (status, out) == (2, "")
    assert "--save" in err


def test_list(bench):
    assert bench("--list", "^layer_norm", "1x768") == (0, f"{CASE}\n", "")
    assert json.loads(bench("--list", CASE, "--format", "json")[1])["cases"] == [CASE]


def test_no_match_is_wrong_use(bench):
    status, out, err = bench("sofmax")
    assert (status, out) == (2, "")
    assert "did you mean softmax" in err
