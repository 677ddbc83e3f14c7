"""Thin virtual environments stacked on the running one, so that nothing large is reinstalled."""

import contextlib
import importlib.metadata
import json
import os
import shlex
import shutil
import signal
import site
import subprocess
import sys
import time
import venv
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from packaging.requirements import InvalidRequirement, Requirement

from fused import git
from fused.errors import IncompleteError
from fused.files import write_text
from fused.measure.project.config import Project, digest

LAYER_RECORD = "layer.json"
_RETRY_SECONDS = 300
_LOG_LINES = 40


class BuildError(IncompleteError):
    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


@dataclass(frozen=True)
class Environment:
    """Sees its own packages first, then each layer's, then those of the running interpreter."""

    folder: Path
    layers: tuple[Path, ...] = ()

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    @property
    def packages(self) -> Path:
        return _site_packages(self.folder)

    def create(self, project: Project) -> None:
        """Make it, or bring its layers up to date."""
        if not self.python.exists():
            venv.EnvBuilder(symlinks=True).create(self.folder)
        # Without a pip of its own, a build's `pip install` would write to the user's environment.
        for name in ("pip", "pip3"):
            script = self.folder / "bin" / name
            script.write_text(f'#!/bin/sh\nexec {shlex.quote(str(self.python))} -m pip "$@"\n')
            script.chmod(0o755)
        lines = [line for folder in self._below() for line in _path_lines(folder, project)]
        # The name sorts last, so that whatever the project installs comes first.
        (self.packages / "~layers.pth").write_text("\n".join(lines) + "\n")

    def variables(self, extra: Mapping[str, str]) -> dict[str, str]:
        inherited = git.environment()
        # As in asv, since it could put the user's checkout ahead of the revision.
        inherited.pop("PYTHONPATH", None)
        if "ASV_PYTHONPATH" in inherited:
            inherited["PYTHONPATH"] = inherited.pop("ASV_PYTHONPATH")
        programs = [folder / "bin" for folder in (self.folder, *self.layers, Path(sys.prefix))]
        return {
            **inherited,
            "PATH": os.pathsep.join([*map(str, programs), inherited.get("PATH", os.defpath)]),
            "VIRTUAL_ENV": str(self.folder),
            "PIP_USER": "false",
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            **extra,
        }

    def run(
        self,
        command: Sequence[str],
        timeout: float,
        *,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        allowed: Collection[int] | None = (0,),
    ) -> None:
        """Run a build command. Whatever it starts ends with it, at Ctrl-C too."""
        log = self.folder / "command.log"
        shown = shlex.join(command)
        with log.open("wb") as output:
            try:
                process = subprocess.Popen(
                    command,
                    cwd=cwd or self.folder,
                    env=self.variables(env or {}),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            except OSError as error:
                raise BuildError(f"a build command could not start: {error}", shown) from None
            try:
                status = process.wait(timeout)
                if allowed is None or status in allowed:
                    return
                problem = f"exited with status {status}"
            except subprocess.TimeoutExpired:
                problem = f"took more than install_timeout, {timeout:g} s"
            finally:
                kill_group(process)
        raise BuildError(f"a build command {problem}", f"$ {shown}\n{log_tail(log)}")

    def with_requirements(self, project: Project, requirements: Sequence[str]) -> "Environment":
        """Add a layer with those that are lacking. Revisions with the same needs share it."""
        lacking = sorted({text for text in requirements if not self._has(text)})
        if not lacking:
            return self
        key = digest(lacking, [layer.name for layer in self.layers], outer_fingerprint())
        layer = Environment(project.cache / "layers" / key, self.layers)
        layer.folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{layer.folder}.lock"):
            if not (layer.folder / LAYER_RECORD).exists():
                remove(layer.folder)
                layer.create(project)
                if not layer._has("pip"):
                    layer.run(["python", "-m", "ensurepip"], project.config.install_timeout)
                layer._fill(project, lacking)
        stacked = Environment(self.folder, (layer.folder, *self.layers))
        stacked.create(project)
        return stacked

    def unavailable(self, project: Project) -> list[str]:
        """What pip could not install. It is retried now and then, in case the network was down."""
        lacking: list[str] = []
        for folder in self.layers:
            record = folder / LAYER_RECORD
            with FileLock(f"{folder}.lock"):
                failed = json.loads(record.read_text())["lacking"]
                if failed and time.time() - record.stat().st_mtime > _RETRY_SECONDS:
                    failed = Environment(folder)._fill(project, failed)
            lacking += failed
        return lacking

    def _fill(self, project: Project, requirements: list[str]) -> list[str]:
        if self._install(project, requirements):
            requirements = []
        elif len(requirements) > 1:
            # A matrix may hold conda's names, so one failure must not cost the rest.
            requirements = [text for text in requirements if not self._install(project, [text])]
        write_text(self.folder / LAYER_RECORD, json.dumps({"version": 1, "lacking": requirements}))
        return requirements

    def _install(self, project: Project, requirements: Sequence[str]) -> bool:
        words = [
            w for text in requirements for w in ([text] if _parse(text) else shlex.split(text))
        ]
        try:
            self.run(["pip", "install", *words], project.config.install_timeout, cwd=project.folder)
        except BuildError:
            return False
        return True

    def _has(self, text: str) -> bool:
        requirement = _parse(text)
        if requirement and requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            return True
        if requirement is None or requirement.url or requirement.extras:
            return False
        path = [str(folder) for folder in (self.packages, *self._below())]
        found = next(iter(importlib.metadata.distributions(name=requirement.name, path=path)), None)
        return found is not None and requirement.specifier.contains(found.version, prereleases=True)

    def _below(self) -> list[Path]:
        return [*map(_site_packages, self.layers), *_outer_packages()]


def outer_fingerprint() -> str:
    """Changes with the interpreter or any installed version, either of which can stale a build."""
    installed = [path.name for folder in _outer_packages() for path in folder.glob("*.*-info")]
    return digest(sys.version, sys.prefix, sorted(installed))


def kill_group(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def log_tail(path: Path) -> str:
    with path.open("rb") as log:
        log.seek(max(path.stat().st_size - 200 * _LOG_LINES, 0))
        return "\n".join(log.read().decode(errors="replace").splitlines()[-_LOG_LINES:])


def remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def _parse(text: str) -> Requirement | None:
    try:
        return Requirement(text)
    except InvalidRequirement:
        return None


def _site_packages(folder: Path) -> Path:
    return Path(site.getsitepackages([str(folder)])[0])


def _outer_packages() -> list[Path]:
    folders = map(Path, dict.fromkeys(sys.path))
    return [folder for folder in folders if folder.name in ("site-packages", "dist-packages")]


def _path_lines(folder: Path, project: Project) -> Iterator[str]:
    """A folder and its own `.pth` lines, less any editable install of the project itself."""
    yield str(folder)
    own_name = project.config.project.lower().replace("-", "_")
    for file in sorted(folder.glob("[!~.]*.pth")):
        text = file.read_text(errors="replace")
        words = file.stem.lower().replace("-", "_").replace(".", "_")
        if f"_{own_name}_" in f"_{words}_" or str(project.repo) in text:
            continue
        for line in text.splitlines():
            if line.strip() and not line.startswith("#"):
                yield line if line.startswith(("import ", "import\t")) else str(folder / line)
