"""What a commit of this project costs a history when it changes no kernel."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from fused.git import git

_CASE = r"time_call\(bias_gelu 128x3072 float32, fused"


def overhead(folder: Path, commits: int = 3) -> bool:
    """A new commit against the same one measured again, when it is already built."""
    source, repo, calls = Path(__file__).parents[2], folder / "repo", folder / "compiler.log"
    git(folder, "clone", "--quiet", source, repo)
    spy = folder / "c++"
    compiler = os.environ.get("CXX") or shutil.which("c++")
    spy.write_text(f'#!/bin/sh\necho "$@" >>"{calls}"\nexec {compiler} "$@"\n')
    spy.chmod(0o755)
    own = {"CXX": str(spy), "FUSED_CACHE_DIR": str(folder / "cache"), "PYTHONPATH": str(source)}

    def measure() -> float:
        shutil.rmtree(folder / "results", ignore_errors=True)
        options = ("-b", _CASE, "--processes=1", "--results", str(folder / "results"))
        command = [sys.executable, "-m", "fused", "history", "HEAD^!", *options]
        start = time.monotonic()
        subprocess.run(command, cwd=repo, env=os.environ | own, check=True, capture_output=True)
        return time.monotonic() - start

    measure()
    at_first = calls.read_text().splitlines()
    new, again = [], []
    for i in range(commits):
        (repo / "README.md").write_text(f"Draft {i}\n")
        author = ("-c", "user.name=drill", "-c", "user.email=drill@example.invalid")
        git(repo, *author, "commit", "--quiet", "--no-gpg-sign", "--no-verify", "-am", "Reword")
        new.append(measure())
        again.append(measure())
    later = calls.read_text().splitlines()[len(at_first) :]
    added = statistics.median(new) - statistics.median(again)
    print(f"compiler calls: {len(at_first)} for the first commit, {len(later)} for {commits} more")
    print(f"a new commit adds {added:.1f} s to the {statistics.median(again):.1f} s of a run")
    return added < 2 and not later
