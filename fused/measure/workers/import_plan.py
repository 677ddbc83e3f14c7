"""The library imports that a fork parent makes once, so that workers need not."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fused.files import write_text
from fused.measure.project.repository import digest

# Quicker imports are simply made again, which also gives every sweep a wholly new layout.
_WORTH_SECONDS = 0.4


@dataclass(frozen=True)
class ImportStep:
    modules: tuple[str, ...]
    variables: tuple[tuple[str, str | None], ...]  # what the project had set in the environment
    seconds: float = field(compare=False)


Steps = tuple[ImportStep, ...]


@dataclass(frozen=True)
class ImportPlan:
    steps: Steps
    outcome: str  # how loading the suite ended; a plan fits only a revision that ends alike

    @staticmethod
    def of(report: dict[str, Any], broken: Sequence[str]) -> "ImportPlan":
        return ImportPlan(read_steps(report["steps"]), digest(report["outcome"], sorted(broken)))

    @staticmethod
    def read(file: Path) -> "ImportPlan | None":
        """It is only a guess, which every worker checks, so a lost one costs just a little time."""
        try:
            stored = json.loads(file.read_text())
            return ImportPlan(read_steps(stored["steps"]), stored["outcome"])
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def write(self, file: Path) -> None:
        """Not if the project sets variables of its own, since they may hold secrets."""
        if all(name.startswith("PYTEST_") for step in self.steps for name, _ in step.variables):
            write_text(file, json.dumps(asdict(self)))


def read_steps(listed: Sequence[dict[str, Any]]) -> Steps:
    return tuple(
        ImportStep(tuple(s["modules"]), tuple(sorted(dict(s["variables"]).items())), s["seconds"])
        for s in listed
    )


def is_worth_sharing(steps: Steps) -> bool:
    return sum(step.seconds for step in steps) >= _WORTH_SECONDS


def common_steps(plans: Sequence[Steps]) -> Steps:
    alike = itertools.takewhile(lambda steps: len(set(steps)) == 1, zip(*plans, strict=False))
    return tuple(steps[0] for steps in alike)
