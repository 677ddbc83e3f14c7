import json

import pytest

from fused.git import git
from fused.perf import load


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def results_opened_by(notebook):
    (line,) = (
        line
        for cell in json.loads(notebook.read_text())["cells"]
        for line in cell["source"]
        if line.startswith("RESULTS =")
    )
    names = {}
    exec(line, names)
    return notebook.parent / names["RESULTS"]


@pytest.mark.parametrize("within", ["", "packages/it's é"])
def test_the_starter_can_be_measured_at_once(command, tmp_path, monkeypatch, within):
    monkeypatch.setenv("FUSED_CACHE_DIR", str(tmp_path / "cache"))
    project = tmp_path / "repo" / within
    project.mkdir(parents=True)
    (project / "mine.py").touch()
    monkeypatch.chdir(project)
    git(tmp_path / "repo", "init", "--quiet")
    git(project, "add", ".")
    git(project, "-c", "user.name=a", "-c", "user.email=a@b.invalid", "commit", "-qm", "One")
    assert command("init").status == 0
    starter = project / "benchmarks/starter.py"
    starter.write_text("import mine\n" + starter.read_text())
    done = command("history", "HEAD", "--processes=1", "--time=0.001")
    assert done.status == 0, done
    assert list(load(project / "benchmarks/results").status) == ["ok"] * 4


def test_the_notebooks_open_a_sample_until_there_are_results(command, tmp_path):
    assert "git init" in command("init", tmp_path).out
    assert {path.name for path in tmp_path.iterdir()} == {"asv.conf.json", "benchmarks"}
    for name in ("02_history", "03_your_results"):
        table = load(results_opened_by(tmp_path / f"benchmarks/notebooks/{name}.ipynb"))
        assert table.commit.nunique() > 20


def test_a_repository_without_a_commit_is_not_told_to_start_another(command, tmp_path):
    git(tmp_path, "init", "--quiet")
    assert "\n  git add . && git commit" in command("init", tmp_path).out


def test_nothing_is_overwritten(command, tmp_path):
    command("init", tmp_path)
    for path in contents(tmp_path).keys() - {tmp_path / "asv.conf.json"}:
        path.write_text("mine")
    (link := tmp_path / "benchmarks/starter.py").unlink()
    link.symlink_to(tmp_path / "elsewhere")
    before = contents(tmp_path)
    status, out, _ = command("init", tmp_path)
    assert (status, "wrote" in out, contents(tmp_path)) == (0, False, before)


def test_an_asv_project_keeps_its_layout_and_its_results(command, tmp_path):
    home = tmp_path / "asv_bench"
    (home / "kept/machine").mkdir(parents=True)
    (home / "kept/machine/machine.json").touch()
    config = {"repo": "..", "benchmark_dir": "cases", "results_dir": "kept"}
    (home / "asv.conf.json").write_text(json.dumps(config))
    command("init", tmp_path)
    assert list(tmp_path.iterdir()) == [home]
    assert (home / "cases/starter.py").exists()
    assert results_opened_by(home / "cases/notebooks/02_history.ipynb").samefile(home / "kept")


def test_scripts_that_are_no_suite_stay_outside_the_new_one(command, tmp_path):
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "benchmarks/train_for_a_day.py").touch()
    command("init", tmp_path)
    config = json.loads((tmp_path / "asv.conf.json").read_text())
    assert {path.name for path in (tmp_path / config["benchmark_dir"]).glob("*.py")} == {
        "__init__.py",
        "starter.py",
    }


def test_pytest_benchmarks_are_used_as_they_are(command, tmp_path):
    git(tmp_path, "init", "--quiet")
    (tmp_path / "test_speed.py").write_text("def test_sum(benchmark): benchmark(sum, [])")
    status, out, _ = command("init", tmp_path)
    assert (status, "Your benchmarks (test_speed.py)" in out) == (0, True)
    assert [path.name for path in (tmp_path / "benchmarks").iterdir()] == ["notebooks"]
    assert not (tmp_path / "asv.conf.json").exists()


@pytest.mark.parametrize("source", [None, "git+https://example.invalid/fused@abc"])
def test_the_workflows_fit_the_project(command, tmp_path, monkeypatch, source):
    monkeypatch.setattr("fused.starter.workflows.own_source", lambda: source)
    git(tmp_path, "init", "--quiet")
    (project := tmp_path / "lib").mkdir()
    (project / "pyproject.toml").write_text('[project]\ndependencies = ["torch<3", "rich"]')
    assert command("init", project, "--workflows").status == 0
    assert len(list(tmp_path.glob(".github/workflows/*"))) == 2
    for name, line in (("nightly", "nightly"), ("pull-request", "compare")):
        text = (tmp_path / f".github/workflows/fused-{name}.yml").read_text()
        assert f"run: fused {line} --config lib " in text
        assert "pip install --no-deps 'torch<3' --index-url" in text
        assert f'FUSED_BENCH: "{source or ""}"' in text
        assert not any(word in text for word in ("vars.", "constraints.txt", "paths:", "cache:"))


@pytest.mark.parametrize(
    ("code", "numbers"),
    [("", "2 3 8"), ("import django", "2 3"), ("from torch import nn", "2 3 5 6 8 9")],
)
def test_only_the_notebooks_that_suit_the_project_are_written(command, tmp_path, code, numbers):
    (tmp_path / "mine.py").write_text(code)
    (tmp_path / "env").mkdir()
    (tmp_path / "env/pyvenv.cfg").touch()
    (tmp_path / "env/lib").mkdir()
    (tmp_path / "env/lib/other.py").write_text("import torch")
    command("init", tmp_path)
    written = sorted(tmp_path.glob("benchmarks/notebooks/*.ipynb"))
    assert [path.name[1] for path in written] == numbers.split()
