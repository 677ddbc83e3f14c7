"""A `fused` that is installed as a tool measures in the project's environment."""

import json
import venv

import pytest

from tests.measure.projects import Repo

SUITE = "import only_there\ndef track_it(): return only_there.VALUE"


def environment(folder, value):
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "only_there.py").write_text(f"VALUE = {value}")
    return folder


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSED_CACHE_DIR", str(tmp_path / "cache"))
    repo = Repo(tmp_path / "project", SUITE, results_dir="results")
    repo.write(".gitignore", ".venv")
    repo.commit(N=1)
    environment(repo.path / ".venv", 1)
    monkeypatch.chdir(repo.path)
    return repo


@pytest.mark.parametrize(
    ("variables", "value"),
    [
        ({}, 1),
        ({"VIRTUAL_ENV": "{}"}, 2),
        ({"CONDA_PREFIX": "{}", "CONDA_DEFAULT_ENV": "mine"}, 2),
        ({"CONDA_PREFIX": "{}", "CONDA_DEFAULT_ENV": "base"}, 1),
    ],
)
def test_the_active_one_comes_before_the_project_s(
    command, project, tmp_path, monkeypatch, variables, value
):
    other = environment(tmp_path / "other", 2)
    for name, text in variables.items():
        monkeypatch.setenv(name, text.format(other))
    done = command("compare", "HEAD", "HEAD", "--format", "json")
    assert json.loads(done.out)["rows"][0]["head"]["value"] == value
    assert f"Using the environment {other if value == 2 else project.path / '.venv'}," in done.err


def test_one_that_is_gone_is_named(command, project, tmp_path, monkeypatch):
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "gone"))
    done = command("compare", "HEAD")
    assert done.status == 2
    assert f"{tmp_path / 'gone'} is not a program" in done.err
