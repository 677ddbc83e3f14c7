"""This project's two benchmarking workflows, fitted to another project."""

import json
import re
import shlex
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

from fused.git import try_git
from fused.measure.project.config import Project
from fused.measure.project.installed import Installed
from fused.measure.project.interpreter import Interpreter
from fused.measure.project.local_packages import LocalPackages
from fused.measure.project.settings import Config, read_pyproject
from fused.measure.project.virtualenv import parse_requirement
from fused.starter.needs import group_installs, python_for

SOURCE_VARIABLE = "FUSED_BENCH"
_OWN_INSTALL = re.compile(r"(?m)^      - name: Install\n(?:        .*\n)+")
_CPU_INDEX = re.compile(r"--index-url \S+")
_OWN_LINES = re.compile(r"(?m)^ +(paths|cache): .*\n")
_COMMAND = re.compile(r"(?<=run: )fused (compare|nightly)")
_PYTHON = re.compile(r'(?<=python-version: ")[\d.]+')
_DEPTH = re.compile(r"fetch-depth: \d+")
# These must come from the same index as torch.
_TORCH_FAMILY = ("torch", "torchvision", "torchaudio")


def fit_workflows(templates: Path, folder: Path, top: Path, runs_pytest: bool) -> dict[Path, bytes]:
    files = {}
    within = "" if folder == top else f" --config {shlex.quote(str(folder.relative_to(top)))}"
    groups = group_installs(folder, top, runs_pytest, _test_for_local(folder, top))
    for template in (templates / "nightly.yml", templates / "pull-request.yml"):
        text = _OWN_LINES.sub("", template.read_text(encoding="utf-8"))
        text = _OWN_INSTALL.sub(lambda own: _install_step(own[0], folder, groups), text)
        text = _COMMAND.sub(lambda command: command[0] + within, text)
        text = _PYTHON.sub(lambda usual: python_for(folder, usual[0]), text)
        text = _DEPTH.sub(lambda depth: _checkout_options(depth[0], top), text)
        files[top / ".github/workflows" / f"fused-{template.name}"] = text.encode()
    return files


def own_source() -> str | None:
    """What pip installs this very fused-bench from, if a runner could reach that too."""
    try:
        origin = json.loads(metadata.distribution("fused-bench").read_text("direct_url.json") or "")
    except (metadata.PackageNotFoundError, ValueError):
        return None
    url, vcs = str(origin.get("url")), origin.get("vcs_info")
    if not url.startswith("https://") or re.search("[@?]", url):  # Those may hold a secret.
        return None
    return f"{vcs['vcs']}+{url}@{vcs['commit_id']}" if vcs else url


def _test_for_local(folder: Path, top: Path) -> Callable[[str], bool]:
    project = Project(folder / "pyproject.toml", Config(), top, has_working_tree=False, top=top)
    local = LocalPackages(top, folder, Installed(project, Interpreter.running()))
    return lambda text: local.find(text, folder) is not None


def _checkout_options(depth: str, top: Path) -> str:
    """A build uses only what is on the disk, and the base may need a submodule's older commit."""
    options = [depth]
    if (top / ".gitmodules").exists():
        options = ["fetch-depth: 0", "submodules: recursive"]
    if try_git(top, "ls-files", ":(attr:filter=lfs)"):
        options.append("lfs: true")
    return "\n          ".join(options)


def _install_step(own: str, folder: Path, groups: list[str]) -> str:
    lines = []
    # Compiling CUDA sources needs the full torch, even on a runner that has no GPU.
    if not try_git(folder, "ls-files", "*.cu"):
        index = _CPU_INDEX.findall(own)[0]
        lines.append(f"pip install --no-deps {shlex.join(_torch_requirements(folder))} {index}")
    # In the file, since GitHub gives a fork's pull request none of the repository's variables.
    source = f"{SOURCE_VARIABLE}: {json.dumps(own_source() or '')}"
    variables = f"        env:\n          {source}  # what pip installs it from\n"
    lines.append(f'pip install "${{{SOURCE_VARIABLE}:?fill it in, in this workflow file}}"')
    script = "".join(f"          {line}\n" for line in (*lines, *groups))
    return f"      - name: Install\n{variables}        run: |\n{script}"


def _torch_requirements(folder: Path) -> list[str]:
    declared = read_pyproject(folder / "pyproject.toml").get("project", {}).get("dependencies", [])
    wanted = {"torch": "torch"}
    for requirement in filter(None, (parse_requirement(str(text)) for text in declared)):
        if requirement.name.lower() in _TORCH_FAMILY:
            wanted[requirement.name.lower()] = f"{requirement.name}{requirement.specifier}"
    return list(wanted.values())
