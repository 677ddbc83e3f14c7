"""Builds and installs a revision once, as its settings say, and keeps the result."""

import contextlib
import email
import json
import re
import shutil
import sys
import time
import tomllib
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from packaging.utils import canonicalize_name

from fused.errors import UsageError
from fused.git import GitError
from fused.measure.project.checkout import check_out
from fused.measure.project.config import Project, Revision
from fused.measure.project.interpreter import Interpreter
from fused.measure.project.matrix import Matrix, choose_matrix
from fused.measure.project.repository import digest
from fused.measure.project.settings import SuiteKind
from fused.measure.project.virtualenv import (
    LAYER_RECORD,
    BuildError,
    Environment,
    parse_requirement,
    path_line,
    remove,
)

_VERSION = 2
_RECORD = "build.json"
_KEPT_BUILDS = 32
_IN_USE_SECONDS = 3600
# Top-level packages of a repository that are not the product, and may well exist elsewhere too.
_NOT_THE_PRODUCT = ("test", "tests", "doc", "docs", "tools", "scripts", "examples", "benchmarks")


@dataclass(frozen=True)
class Build:
    """A revision that is ready to run."""

    project: Project
    revision: Revision
    folder: Path
    environment: Environment
    variables: dict[str, str]  # asv's own, and those of the matrix
    packages: tuple[str, ...]  # the top-level names that must be imported from `folder`
    notes: tuple[str, ...]
    unmet_pins: tuple[str, ...] = ()  # versions that the matrix names and the environment lacks

    def touch(self) -> None:
        """Keep it from being pruned."""
        (self.folder / _RECORD).touch()


def build_revision(
    project: Project,
    revision: Revision,
    on_build: Callable[[], object] = lambda: None,
    interpreter: Interpreter | None = None,
) -> Build:
    """Return the cached build, or call `on_build` and make it. Raises `BuildError`."""
    interpreter = interpreter or Interpreter.running()
    config, matrix = project.config, choose_matrix(project, interpreter)
    recipe: list[object] = [
        config.build_command,
        config.install_command,
        config.build,
        config.repo_subdir,
    ]
    recipe += [_requirements(project, matrix), matrix.build_variables]
    recipe += [interpreter.fingerprint(), _VERSION]
    # All builds have paths of one length, since a longer path shifts a process's memory.
    folder = project.cache / "builds" / digest(revision.commit, revision.changes_digest, recipe)
    folder.parent.mkdir(parents=True, exist_ok=True)
    folder = folder.resolve()
    with FileLock(f"{folder}.lock"):
        record = _read_record(folder)
        if record is None:
            on_build()
            remove(folder)
            try:
                record = _Builder(project, revision, matrix, folder, interpreter).run()
            except BaseException:
                remove(folder)
                raise
            (folder / _RECORD).write_text(json.dumps(record))
        (folder / _RECORD).touch()
    _prune(folder.parent)
    environment = Environment(folder / "env", interpreter, tuple(map(Path, record["layers"])))
    notes = [
        f"pip could not install {text}, so the suite ran with what this environment has."
        for text in environment.unavailable(project)
    ]
    if matrix.conda_only:
        names = ", ".join(matrix.conda_only)
        notes.append(f"These are conda's names, so pip was not asked for them: {names}.")
    unmet = [text for text in matrix.requirements if _is_pin(text) and not environment.has(text)]
    unmet += [f"{name} {version}" for name, version in matrix.conda_only.items() if version]
    variables = _asv_variables(project, revision, folder, interpreter) | matrix.variables
    packages = tuple(record["packages"])
    return Build(
        project,
        revision,
        folder,
        environment,
        variables,
        packages,
        (*matrix.notes, *notes),
        tuple(unmet),
    )


def _requirements(project: Project, matrix: Matrix) -> list[str]:
    runner = ["pytest>=7.2"] if project.config.kind is SuiteKind.PYTEST else []
    return [*matrix.requirements, *project.config.requirements, *runner]


def _is_pin(text: str) -> bool:
    requirement = parse_requirement(text)
    return bool(requirement and requirement.specifier)


def _name(text: str) -> str:
    requirement = parse_requirement(text)
    return canonicalize_name(requirement.name) if requirement else text


class _Builder:
    def __init__(
        self,
        project: Project,
        revision: Revision,
        matrix: Matrix,
        folder: Path,
        interpreter: Interpreter,
    ) -> None:
        self.project, self.revision, self.matrix, self.folder = project, revision, matrix, folder
        self.variables = _asv_variables(project, revision, folder, interpreter)
        self.source = Path(self.variables["ASV_BUILD_DIR"])
        self.wheels = Path(self.variables["ASV_BUILD_CACHE_DIR"])
        self.environment = Environment(folder / "env", interpreter)

    def run(self) -> dict[str, Any]:
        try:
            check_out(self.project.repo, self.revision, self.folder / "project")
        except GitError as error:
            raise BuildError("its files could not be checked out", str(error)) from None
        self.wheels.mkdir()
        self.environment.create(self.project)
        self.environment = self.environment.with_requirements(
            self.project, _requirements(self.project, self.matrix)
        )
        if (command := self.project.config.build) is None:
            self._build()
            self._install()
        else:
            self._build_by_shell(command)
        self._complete_source()
        return {
            "version": _VERSION,
            "layers": [str(layer) for layer in self.environment.layers],
            "packages": self._packages(),
        }

    def _build(self) -> None:
        commands = self.project.config.build_command
        if commands:
            self._require(["pip", "build", "wheel", *self._build_requirements()])
            self._run(commands)
        elif commands is None and self._is_installable():
            self._require(["pip", *self._build_requirements()])
            command = "python -m pip wheel --no-deps -w {build_cache_dir} {build_dir}"
            try:
                self._run(command + " --no-build-isolation")
            except BuildError:
                # Slower, but it also gets what a build backend asks for only when it runs.
                self._run_or_advise(command)

    def _run_or_advise(self, command: str) -> None:
        try:
            self._run(command)
        except BuildError as error:
            advice = 'if it is not meant to be installed, --build "" runs it from its source'
            raise BuildError(f"pip could not build its wheel; {advice}", error.log) from None

    def _build_by_shell(self, command: str) -> None:
        self._require(["pip"])
        self.environment.run(
            ["/bin/sh", "-c", command],
            self.project.config.install_timeout,
            cwd=self.source,
            env=self.variables | self.matrix.build_variables,
        )
        self._put_source_on_path()

    def _install(self) -> None:
        commands, wheel = self.project.config.install_command, self._wheel()
        if wheel:
            self._require(_dependencies(wheel))
        if commands:
            self._run(commands)
        # pip passes over a wheel whose version the outer environment already has.
        if wheel and not any(self.environment.packages.glob("*.dist-info")):
            self._run("in-dir={env_dir} pip install --force-reinstall {wheel_file}")
        elif not commands and not wheel:
            self._put_source_on_path()

    def _put_source_on_path(self) -> None:
        roots = [root for root in (self.source / "src", self.source) if root.is_dir()]
        (self.environment.packages / "project.pth").write_text("\n".join(map(path_line, roots)))

    def _complete_source(self) -> None:
        """Tests and scripts may import from the source, which lacks what the build generated."""
        for package in self.environment.packages.glob("*/__init__.py"):
            for root in (self.source, self.source / "src", self.source / "python"):
                if (target := root / package.parent.name).is_dir():
                    shutil.copytree(
                        package.parent,
                        target,
                        dirs_exist_ok=True,
                        ignore=shutil.ignore_patterns("__pycache__"),
                        copy_function=lambda old, new: Path(new).exists() or shutil.copy(old, new),
                    )

    def _require(self, requirements: list[str]) -> None:
        """The matrix's pins stand, since results are stored under them."""
        pinned = {_name(text) for text in self.matrix.requirements if _is_pin(text)}
        wanted = [text for text in requirements if _name(text) not in pinned]
        self.environment = self.environment.with_requirements(self.project, wanted)

    def _run(self, commands: str | list[str]) -> None:
        from asv.util import UserError, interpolate_command

        for template in [commands] if isinstance(commands, str) else commands:
            fields = {key[4:].lower(): value for key, value in self.variables.items() if key[4:]}
            if wheel := self._wheel():
                fields["wheel_file"] = str(wheel)
            elif "{wheel_file}" in str(template):
                raise BuildError("build_command left no wheel in {build_cache_dir}")
            try:
                command, env, allowed, cwd = interpolate_command(str(template), fields)
            except (UserError, ValueError, IndexError) as error:
                raise UsageError(f"{self.project.config_path}: {template!r}: {error}") from None
            # A shared layer has the dependencies, which may be gigabytes.
            if str(wheel) in command and re.search(r"pip3? install ", " ".join(command)):
                command.append("--no-deps")
            if command:
                self.environment.run(
                    command,
                    self.project.config.install_timeout,
                    cwd=self.source / (cwd or ""),
                    env=self.variables | self.matrix.build_variables | env,
                    allowed=allowed,
                )

    def _wheel(self) -> Path | None:
        """The project's wheel, among any of its dependencies' that `pip wheel` left beside it."""
        wheels = list(self.wheels.glob("*.whl"))
        if len(wheels) > 1:
            name = canonicalize_name(self.project.config.project)
            wheels = [path for path in wheels if canonicalize_name(path.name.split("-")[0]) == name]
        return wheels[0] if wheels else None

    def _is_installable(self) -> bool:
        tables = self._pyproject().keys() & {"project", "build-system"}
        return bool(tables) or (self.source / "setup.py").exists()

    def _build_requirements(self) -> list[str]:
        return list(self._pyproject().get("build-system", {}).get("requires", ["setuptools"]))

    def _pyproject(self) -> dict[str, Any]:
        try:
            return tomllib.loads((self.source / "pyproject.toml").read_text(encoding="utf-8"))
        except FileNotFoundError:
            return {}
        except ValueError as error:
            raise BuildError(f"its pyproject.toml is not valid: {error}") from None

    def _packages(self) -> list[str]:
        roots = (self.source, self.source / "src", self.environment.packages)
        names = {file.parent.name for root in roots for file in root.glob("*/__init__.py")}
        if (self.environment.packages / "project.pth").exists():
            modules = {file.stem for root in roots[:2] for file in root.glob("*.py")}
            names |= modules - sys.stdlib_module_names - {"conftest", "setup", "__main__"}
        names -= {*_NOT_THE_PRODUCT, self.project.suite.name}
        if self.project.config.declares_name:
            # Its own name counts even if the revision lacks it, when a stale copy would stand in.
            names.add(self.project.config.project.lower().replace("-", "_"))
        return sorted(names)


def _asv_variables(
    project: Project, revision: Revision, folder: Path, interpreter: Interpreter
) -> dict[str, str]:
    return {
        "ASV": "true",
        "ASV_PROJECT": project.config.project,
        "ASV_CONF_DIR": str(project.folder),
        "ASV_ENV_NAME": f"virtualenv-py{interpreter.minor_version}",
        "ASV_ENV_TYPE": "virtualenv",
        "ASV_ENV_DIR": str(folder / "env"),
        "ASV_COMMIT": revision.commit,
        "ASV_BUILD_DIR": str(folder / "project" / project.config.repo_subdir),
        "ASV_BUILD_CACHE_DIR": str(folder / "wheels"),
    }


def _dependencies(wheel: Path) -> list[str]:
    with zipfile.ZipFile(wheel) as archive:
        name = next(n for n in archive.namelist() if re.fullmatch(r"[^/]+-info/METADATA", n))
        return email.message_from_bytes(archive.read(name)).get_all("Requires-Dist", [])


def _read_record(folder: Path) -> dict[str, Any] | None:
    """None unless the build finished and all that it rests on is still there."""
    try:
        record: dict[str, Any] = json.loads((folder / _RECORD).read_text())
    except (OSError, ValueError):
        return None
    return record if all(Path(layer, LAYER_RECORD).exists() for layer in record["layers"]) else None


def _prune(builds: Path) -> None:
    for folder in builds.glob("*/"):
        # Without a record and a builder, it is what a killed run left half made.
        if not (folder / _RECORD).exists():
            with contextlib.suppress(Timeout), FileLock(f"{folder}.lock", timeout=0):
                if not (folder / _RECORD).exists():
                    remove(folder)
    used = {}
    for record in builds.glob(f"*/{_RECORD}"):
        try:
            used[record] = record.stat().st_mtime
        except FileNotFoundError:
            continue  # Another run has just pruned it.
    for record in sorted(used, key=used.__getitem__)[:-_KEPT_BUILDS]:
        if time.time() - used[record] > _IN_USE_SECONDS:
            record.unlink(missing_ok=True)
            remove(record.parent)
