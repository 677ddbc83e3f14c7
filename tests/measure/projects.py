"""Small asv projects in real git repositories."""

import json
from pathlib import Path
from textwrap import dedent

from fused.git import git

# A clock that only the code under test advances, so verdicts do not depend on the machine.
PACKAGE = """
now = 0
def clock(): return now * 1e-6
def spend(microseconds):
    global now
    now += microseconds
"""


class Repo:
    def __init__(self, path: Path, suite: str | None, **config):
        """With no `suite`, it has no asv configuration either."""
        self.path = path
        path.mkdir(parents=True)
        self.git("init", "--quiet", "--initial-branch=main")
        if suite is None:
            return
        settings = json.dumps({"version": 1, "project": "pkg", "repo": ".", **config})
        self.write("asv.conf.json", f"// A comment.\n{settings}")
        self.write("benchmarks/__init__.py", "")
        self.write("benchmarks/suite.py", "import pkg\ntimer = pkg.clock\n" + dedent(suite))

    def git(self, *arguments):
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        return git(self.path, *identity, "-c", "commit.gpgsign=false", *arguments)

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(dedent(text))

    def set(self, **values):
        lines = "".join(f"{name} = {value!r}\n" for name, value in values.items())
        self.write("pkg/__init__.py", PACKAGE + lines)

    def commit(self, **values):
        self.set(**values)
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "-m", "A commit")
        return self.git("rev-parse", "HEAD")

    def snapshot(self):
        """Every file, git's own included."""
        return {path: path.read_bytes() for path in self.path.rglob("*") if path.is_file()}


def rows_of(comparison):
    return {row.name.removeprefix("suite."): row for row in comparison.rows}
