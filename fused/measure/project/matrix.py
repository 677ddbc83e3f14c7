"""Picks the one environment of an asv matrix that a comparison runs in."""

import itertools
import re
import sys
from dataclasses import dataclass

from fused.errors import UsageError
from fused.measure.project.config import Project


@dataclass(frozen=True)
class Matrix:
    requirements: list[str]  # as pip spells them
    build_variables: dict[str, str]
    variables: dict[str, str]  # for the benchmarks, so the build's as well
    notes: list[str]


def choose_matrix(project: Project) -> Matrix:
    """The first combination that is not excluded, on the Python that is running."""
    from asv.environment import iter_matrix
    from asv.util import UserError

    config = project.config
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    try:
        combinations = iter_matrix(config.environment_type or "virtualenv", [python], config, True)
        first, *others = itertools.islice(combinations, 2)
    except (UserError, TypeError, AttributeError, re.error) as error:
        raise UsageError(f"the matrix in {project.config_path} is not valid: {error}") from None

    def entries(*kinds: str) -> dict[str, str]:
        return {name: str(value) for (kind, name), value in first.items() if kind in kinds}

    requirements = [_requirement(name, version) for name, version in entries("req").items()]
    variables = entries("env", "env_nobuild")
    notes = []
    if others:
        chosen = ", ".join([*requirements, *map("=".join, variables.items())]) or "no requirements"
        notes.append(f"Only the first environment of the matrix was used: {chosen}.")
    if config.pythons and python not in config.pythons:
        notes.append(f"This ran on Python {python}, which the configuration does not list.")
    return Matrix(requirements, entries("env"), variables, notes)


def _requirement(name: str, version: str) -> str:
    name = name.removeprefix("pip+")
    return f"{name}=={version}" if version[:1].isdigit() else f"{name} {version}".strip()
