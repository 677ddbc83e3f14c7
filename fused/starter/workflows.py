"""This project's two benchmarking workflows, fitted to another project."""

import json
import re
import shlex
from importlib import metadata
from pathlib import Path

from fused.git import try_git
from fused.measure.project.settings import read_pyproject
from fused.measure.project.virtualenv import parse_requirement

SOURCE_VARIABLE = "FUSED_BENCH"
_OWN_INSTALL = re.compile(r"(?m)^      - name: Install\n(?:        .*\n)+")
_CPU_INDEX = re.compile(r"--index-url \S+")
_OWN_LINES = re.compile(r"(?m)^ +(paths|cache): .*\n")
_COMMAND = re.compile(r"(?<=run: )fused (compare|nightly)")
# These must come from the same index as torch.
_TORCH_FAMILY = ("torch", "torchvision", "torchaudio")


def fit_workflows(templates: Path, folder: Path, top: Path) -> dict[Path, bytes]:
    files = {}
    within = "" if folder == top else f" --config {shlex.quote(str(folder.relative_to(top)))}"
    for template in (templates / "nightly.yml", templates / "pull-request.yml"):
        text = _OWN_LINES.sub("", template.read_text(encoding="utf-8"))
        text = _OWN_INSTALL.sub(lambda own: _install_step(own[0], folder), text)
        text = _COMMAND.sub(lambda command: command[0] + within, text)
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


def _install_step(own: str, folder: Path) -> str:
    lines = []
    # Compiling CUDA sources needs the full torch, even on a runner that has no GPU.
    if not try_git(folder, "ls-files", "*.cu"):
        index = _CPU_INDEX.findall(own)[0]
        lines.append(f"pip install --no-deps {shlex.join(_torch_requirements(folder))} {index}")
    variables = ""
    if source := own_source():
        lines.append(f"pip install {shlex.quote(source)}")
    else:
        variables = f"        env:\n          SOURCE: ${{{{ vars.{SOURCE_VARIABLE} }}}}\n"
        lines.append(f'pip install "${{SOURCE:?set the repository variable {SOURCE_VARIABLE}}}"')
    script = "".join(f"          {line}\n" for line in lines)
    return f"      - name: Install\n{variables}        run: |\n{script}"


def _torch_requirements(folder: Path) -> list[str]:
    declared = read_pyproject(folder / "pyproject.toml").get("project", {}).get("dependencies", [])
    wanted = {"torch": "torch"}
    for requirement in filter(None, (parse_requirement(str(text)) for text in declared)):
        if requirement.name.lower() in _TORCH_FAMILY:
            wanted[requirement.name.lower()] = f"{requirement.name}{requirement.specifier}"
    return list(wanted.values())
