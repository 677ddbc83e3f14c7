"""The files that `fused init` gives a project.

`fused init` starts a suite, and overwrites nothing. It writes `asv.conf.json`,
`benchmarks/starter.py`, and the notebooks that suit your project in `benchmarks/notebooks`, with
sample results for them to open. If `benchmarks/` holds other scripts, it uses `benchmarks/suite/`,
since asv would import them. A project with pytest benchmarks or commands gets only the notebooks.
`--workflows` adds two GitHub workflows.

The workflows set up a Python that `requires-python` allows: the one in `.python-version`, or else
the nearest to 3.12. They check out your submodules, and install the dependency groups and extras
whose names contain `bench`, `perf`, `speed` or `asv`. For a pytest suite they add those that start
with `test`. If there are none, they take the groups that list asv, pytest-benchmark or
pytest-codspeed, and failing that uv's default groups or `dev`.

All but the configuration and the workflows go under `benchmarks/`. Any other new folder at the top,
such as `notebooks/`, would stop setuptools from finding a package with a flat layout.
"""

import json
import os
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fused.errors import UsageError
from fused.git import find_commit, try_git
from fused.measure.project.config import Project
from fused.measure.project.locating import asv_config_in
from fused.measure.project.pytest_files import find_benchmark_tests
from fused.measure.project.repository import top_of
from fused.measure.project.settings import SuiteKind, own_table, read_asv_config
from fused.starter.suited import suited_notebooks
from fused.starter.workflows import fit_workflows

_HERE = Path(__file__).parent
_SAMPLE = "sample-results"
# The line of a notebook that says which results it opens, as it stands in the file's JSON.
_RESULTS_LINE = re.compile(r'"RESULTS = \\"[^"]*\\"')


@dataclass(frozen=True)
class StarterFiles:
    files: dict[Path, bytes]
    sample: dict[Path, bytes]  # results for the notebooks to open, if the project has none
    benchmark: Path | None  # the starter benchmark, unless the project has tests or commands
    found: tuple[str, ...]  # those tests or commands
    notebooks: Path
    is_in_git: bool
    has_commit: bool


def starter_files(folder: Path, workflows: bool = False) -> StarterFiles:
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder; give your project's, or create it first")
    folder = folder.resolve()
    files, benchmark = {}, None
    if own := _suite_without_asv(folder):
        suite, results = folder / "benchmarks", own.folder / own.config.results_dir
    else:
        if config_path := asv_config_in(folder):
            settings = vars(read_asv_config(config_path))
        else:
            config_path, settings = folder / "asv.conf.json", _settings_for(folder)
            files[config_path] = (json.dumps(settings, indent=4) + "\n").encode()
        suite, results = (
            config_path.parent / settings[f"{key}_dir"] for key in ("benchmark", "results")
        )
        benchmark = suite / "starter.py"
        files |= {suite / "__init__.py": b"", benchmark: (_HERE / "starter.py.txt").read_bytes()}
    notebooks = suite / "notebooks"
    for needed in (suite, notebooks):
        if needed.exists() and not needed.is_dir():
            raise UsageError(f"{needed} is a file, where a folder is needed; rename it")
    if workflows:
        top, runs_pytest = top_of(folder) or folder, bool(own and own.config.pytest)
        files |= fit_workflows(_shipped(".github/workflows"), folder, top, runs_pytest)

    theirs = os.path.relpath(results, notebooks)
    line, sample = f"RESULTS = {theirs!r}", {}
    if not any(results.glob("*/*.json")):
        line = (
            f"RESULTS = {_SAMPLE!r}  # fused-bench's own; `fused history` puts yours in {theirs!r}"
        )
        source = _shipped("results/asv")
        sample = {
            notebooks / _SAMPLE / path.relative_to(source): path.read_bytes()
            for path in source.rglob("*.json")
        }
    for path in (_shipped("notebooks") / name for name in suited_notebooks(folder)):
        text = _RESULTS_LINE.sub(lambda _: json.dumps(line)[:-1], path.read_text(encoding="utf-8"))
        files[notebooks / path.name] = text.encode()
    found = (*own.config.pytest, *own.config.run) if own else ()
    is_in_git = bool(try_git(folder, "rev-parse", "--git-dir"))
    has_commit = bool(find_commit(folder, "HEAD"))
    return StarterFiles(files, sample, benchmark, found, notebooks, is_in_git, has_commit)


def _suite_without_asv(folder: Path) -> Project | None:
    """Tests or commands that the other commands would run as things stand."""
    table = own_table(folder / "pyproject.toml") or {}
    if not (table.keys() & {"pytest", "tests", "run"}) and (
        asv_config_in(folder) or not find_benchmark_tests(folder)
    ):
        return None
    project = Project.load(folder)
    return None if project.config.kind is SuiteKind.ASV else project


def write_new(path: Path, content: bytes) -> bool:
    """False, with nothing written, if something of that name is there."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("xb") as file:
            file.write(content)
    except FileExistsError:
        return False
    except OSError:
        path.unlink(missing_ok=True)  # Or the next run would keep half a file.
        raise
    return True


def _shipped(name: str) -> Path:
    """The wheel carries these folders here, and a checkout has them at its top."""
    return next(path for path in (_HERE / name, _HERE.parents[1] / name) if path.is_dir())


def _settings_for(folder: Path) -> dict[str, Any]:
    top = top_of(folder) or folder
    within = {"repo_subdir": os.path.relpath(folder, top)} if top != folder else {}
    # asv imports every module of a suite, so other scripts there must stay outside it.
    suite = "benchmarks/suite" if any(folder.glob("benchmarks/*.py")) else "benchmarks"
    return {
        "version": 1,
        "project": _declared_name(folder) or folder.name,
        "repo": os.path.relpath(top, folder),
        **within,
        "branches": ["HEAD"],
        "environment_type": "virtualenv",
        "benchmark_dir": suite,
        "results_dir": "benchmarks/results",
        "env_dir": ".asv/env",
        "html_dir": ".asv/html",
    }


def _declared_name(folder: Path) -> str | None:
    try:
        text = (folder / "pyproject.toml").read_text(encoding="utf-8")
        return str(tomllib.loads(text)["project"]["name"])
    except (OSError, ValueError, LookupError, TypeError):
        return None
