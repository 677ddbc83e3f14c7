"""One trial: two new commits of the calibration project, and a tool's verdicts on them."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

from fused.errors import IncompleteError
from fused.git import git
from fused.measure.project.build import build_revision
from fused.measure.project.config import Project
from fused.perf.comparison.comparison import Comparison

CASES = [
    f"{kind}_{size}"
    for kind in ("interpret", "allocate", "sort", "multiply", "stream")
    for size in (1, 10, 30, 100)
]


@dataclass(frozen=True)
class Scenario:
    plants: tuple[int, ...]  # per cent slower, each for a case drawn at random
    min_effect: float


SCENARIOS = {
    "unchanged": Scenario((), 0.02),
    "large": Scenario((5,) * 10, 0.02),
    "small": Scenario((1, 2, 3) * 5, 0.005),
}


@dataclass(frozen=True)
class TrialResult:
    tool: str
    scenario: str
    status: int
    budget: float | None
    seconds: float
    planted: dict[str, int]  # by case, in per cent
    verdicts: dict[str, str]


class Calibration:
    """A scratch repository, in which the tools run as a user would run them."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.repo = folder, folder / "repo"
        os.environ["FUSED_CACHE_DIR"] = str(folder / "cache")
        shutil.copytree(Path(__file__).with_name("project"), self.repo, dirs_exist_ok=True)
        git(self.repo, "init", "--quiet")

    def run(self, tool: str, name: str, budget: float | None) -> TrialResult:
        scenario = SCENARIOS[name]
        chosen = random.sample(CASES, len(scenario.plants))
        planted = dict.fromkeys(CASES, 0) | dict(zip(chosen, scenario.plants, strict=True))
        commits = [self._commit(dict.fromkeys(CASES, 0)), self._commit(planted)]
        if tool != "asv":
            tests = ["tests"] if tool == "pytest" else []
            self._build(commits, tests)
            start = time.monotonic()
            status, verdicts = self._fused(commits, tests, scenario.min_effect, budget)
        else:
            self._set_up_asv()
            start, budget = time.monotonic(), None
            status, verdicts = self._asv(commits, scenario.min_effect)
        seconds = round(time.monotonic() - start, 1)
        return TrialResult(tool, name, status, budget, seconds, planted, verdicts)

    def _commit(self, planted: dict[str, int]) -> str:
        steps = {case: 100 + percent for case, percent in planted.items()}
        (self.repo / "workloads" / "steps.json").write_text(json.dumps(steps))
        git(self.repo, "add", "--all")
        author = ("-c", "user.name=calibration", "-c", "user.email=calibration@example.invalid")
        commit = ("commit", "--allow-empty", "--no-gpg-sign", "--no-verify", "-m", uuid.uuid4().hex)
        git(self.repo, *author, *commit)
        return git(self.repo, "rev-parse", "HEAD")

    def _build(self, commits: list[str], tests: list[str]) -> None:
        project = Project.load(self.repo, pytest=tests)
        for commit in commits:
            build_revision(project, project.revision(commit))

    def _fused(
        self, commits: list[str], tests: list[str], min_effect: float, budget: float | None
    ) -> tuple[int, dict[str, str]]:
        options = [f"--min-effect={min_effect}", *([f"--budget={budget}"] if budget else [])]
        options += [f"--pytest={path}" for path in tests]
        done = self._python("fused", "compare", *commits, "--format=json", *options)
        if done.returncode not in (0, 1):
            raise IncompleteError(f"fused compare failed:\n{done.stderr}{done.stdout[:2000]}")
        rows = Comparison.from_json(done.stdout).rows
        return done.returncode, {
            case: str(row.verdict) for row in rows for case in row.params.values()
        }

    def _set_up_asv(self) -> None:
        if not (self.folder / "asv" / "env").exists():
            self._python("asv", "setup")
        self._python("asv", "machine", "--yes", HOME=str(self.folder))

    def _asv(self, commits: list[str], min_effect: float) -> tuple[int, dict[str, str]]:
        # Its default factor of 1.1 would hide every plant, so it gets the same threshold.
        options = (f"--factor={1 + min_effect}", "--no-only-changed")
        done = self._python("asv", "continuous", *options, *commits, HOME=str(self.folder))
        marks = re.findall(r"^\| ([-+~ ]) .*time_work\('(\w+)'\)", done.stdout, re.MULTILINE)
        if len(marks) != len(CASES):
            raise IncompleteError(f"asv continuous failed:\n{done.stderr}{done.stdout[-2000:]}")
        words = {"+": "slower", "-": "faster"}
        return done.returncode, {case: words.get(mark, "unchanged") for mark, case in marks}

    def _python(self, *arguments: str, **env: str) -> subprocess.CompletedProcess[str]:
        command = [sys.executable, "-m", *arguments]
        return subprocess.run(
            command, cwd=self.repo, env=os.environ | env, capture_output=True, text=True
        )
