"""A small asv project whose commits can be made slower by an exact amount of work."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from fused.git import git

_CONFIG = {
    "version": 1,
    "project": "planted",
    "repo": ".",
    "branches": ["main"],
    "environment_type": "virtualenv",
    "launch_method": "forkserver",
    "build_command": [],
    "install_command": [
        'python -c "import site, sys; print(sys.argv[1], '
        "file=open(site.getsitepackages()[0] + '/planted.pth', 'w'))\" {build_dir}"
    ],
    "uninstall_command": [],
    "env_dir": "../env",
    "html_dir": "../html",
}
_SUITE = """
import tracemalloc

import planted


def time_loop():
    planted.loop()


def time_sort():
    planted.sort()


def time_copy():
    planted.copy()


def track_peak():
    tracemalloc.start()
    planted.buffer()
    return tracemalloc.get_traced_memory()[1] // 1024 * 1024


track_peak.unit = "bytes"
"""
# A call repeats one step, so 105 in place of 100 is 5% more of the very same work.
_PACKAGE = """
_VALUES = [(i * 7919) % 101 for i in range(100)]
_BLOCK = bytes(65536)


def loop():
    for _ in range({loop}):
        sum(range(100))


def sort():
    for _ in range({sort}):
        sorted(_VALUES)


def copy():
    for _ in range({copy}):
        bytearray(_BLOCK)


def buffer():
    return bytearray({buffer} * 1024)
"""


class Scratch:
    """Commands run in it as a user would run them, with a cache and a home of their own."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.repo = folder, folder / "repo"
        self.results = self.repo / "results"
        self.amounts = {"loop": 100, "sort": 100, "copy": 100, "buffer": 1024}
        source = str(Path(__file__).parents[2])
        own = {"FUSED_CACHE_DIR": str(folder / "cache"), "HOME": str(folder), "PYTHONPATH": source}
        self.environment = os.environ | own | {"TMPDIR": str(folder)}
        for name in ("benchmarks", "planted"):
            (self.repo / name).mkdir(parents=True)
        (self.repo / "asv.conf.json").write_text(json.dumps(_CONFIG))
        (self.repo / "benchmarks/__init__.py").touch()
        (self.repo / "benchmarks/suite.py").write_text(_SUITE)
        (self.repo / ".gitignore").write_text("/results\n/fused-nightly\n__pycache__\n")
        git(self.repo, "init", "--quiet", "--initial-branch=main")
        self.root = self.commit("Start")

    def commit(self, subject: str, *, broken: bool = False, **amounts: int) -> str:
        self.amounts |= amounts
        text = f"# {subject}\n{_PACKAGE.format(**self.amounts)}" + ("def (" if broken else "")
        (self.repo / "planted/__init__.py").write_text(text)
        git(self.repo, "add", "--all")
        author = ("-c", "user.name=drill", "-c", "user.email=drill@example.invalid")
        options = ("--quiet", "--allow-empty", "--no-gpg-sign", "--no-verify")
        git(self.repo, *author, "commit", *options, "-m", subject)
        return git(self.repo, "rev-parse", "HEAD")

    def start(self, *arguments: str, **options: Any) -> subprocess.Popen[str]:
        """`arguments` begin with a module's name."""
        command = [sys.executable, "-m", *arguments]
        return subprocess.Popen(command, cwd=self.repo, env=self.environment, text=True, **options)

    def run(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        with self.start(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            output, errors = process.communicate()
        return subprocess.CompletedProcess(arguments, process.returncode, output, errors)

    def stored(self) -> dict[Path, bytes]:
        return {path: path.read_bytes() for path in self.results.glob("*/*-*.json")}

    def night(self) -> dict[str, Any]:
        report: dict[str, Any] = json.loads((self.repo / "fused-nightly/nightly.json").read_text())
        return report
