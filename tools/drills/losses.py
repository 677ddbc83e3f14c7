"""Drills of whether work survives: kills of the command, and of a cluster's worker."""

import itertools
import json
import random
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from tools.drills.scratch import Scratch

# These drills need results, not good ones.
_QUICK = ("-b", "peak", "--processes=1")
_PATIENCE = 90


def kills(scratch: Scratch, chance: random.Random, count: int = 20, growth: int = 3) -> bool:
    """SIGKILL at random moments. Whatever was stored or announced before must still be there.

    Each run gets `growth` new commits, and every fifth a regression too.
    """
    start = time.monotonic()
    scratch.run("fused", "nightly", *_QUICK)
    longest = time.monotonic() - start
    commits, culprits, alerts = [scratch.root], set(), set()
    killed = lost = 0
    runs = itertools.count()
    while killed < count:
        commits += [scratch.commit(f"Commit {len(commits) + i}") for i in range(growth)]
        if next(runs) % 5 == 0:
            commits.append(scratch.commit("Grow", buffer=scratch.amounts["buffer"] + 64))
            culprits.add(commits[-1])
        before = scratch.stored()
        command = ("nightly",) if killed % 2 else ("history", "HEAD")
        pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        with scratch.start("fused", *command, *_QUICK, **pipes) as process:
            with suppress(subprocess.TimeoutExpired):
                process.wait(chance.uniform(0.1, 1) * longest)
            process.kill()
            log = process.communicate()[1]
        killed += process.returncode < 0
        after = scratch.stored()
        print(f"fused {command[0]}: status {process.returncode}, {len(after)} results")
        announced = {line[:8] for line in log.splitlines() if " s  " in line}
        lost += sum(after.get(path) != data for path, data in before.items())
        lost += len(announced - {path.name[:8] for path in after})
        for path in [*scratch.results.rglob("*.json"), *scratch.results.glob(".fused/*.state")]:
            json.loads(path.read_bytes())
        alerts |= {each["commit"] for each in scratch.night()["new"]}
    resumed = scratch.run("fused", "history", "HEAD", *_QUICK)
    scratch.run("fused", "nightly", *_QUICK)
    alerts |= {each["commit"] for each in scratch.night()["new"]}
    print(f"{killed} kills lost {lost} results; {len(alerts & culprits)} of {len(culprits)} alerts")
    is_whole = _stored_once(scratch, commits) and not list(scratch.results.glob("[!.]*/.*.partial"))
    return not lost and resumed.returncode == 0 and is_whole and alerts == culprits


def cluster(scratch: Scratch, count: int = 9) -> bool:
    """Two Dask workers on loopback. One is killed while it holds a commit."""
    from distributed import Client

    commits = [scratch.root, *(scratch.commit(f"Commit {i}") for i in range(count - 1))]
    with dask_cluster(scratch) as (address, workers), Client(address) as client:
        client.wait_for_workers(len(workers), timeout=_PATIENCE)
        named = {about["name"]: at for at, about in client.scheduler_info()["workers"].items()}
        command = (
            "fused",
            "history",
            "HEAD",
            "--scheduler",
            address,
            "-b",
            "loop",
            "--processes=1",
        )
        with scratch.start(*command, stderr=subprocess.PIPE) as process:
            _wait_until(lambda: len(scratch.stored()) >= count // 3, process)
            _wait_until(lambda: client.processing()[named["worker-0"]], process)
            workers[0].kill()
            log = process.communicate()[1]
    announced = sorted(line[:8] for line in log.splitlines() if " s  " in line)
    is_once = announced == sorted(commit[:8] for commit in commits)
    return process.returncode == 0 and _stored_once(scratch, commits) and is_once


@contextmanager
def dask_cluster(scratch: Scratch) -> Iterator[tuple[str, list[subprocess.Popen[str]]]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = f"tcp://127.0.0.1:{port}"
    local = ("--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0")
    with ExitStack() as stack:

        def start(*arguments: str) -> subprocess.Popen[str]:
            silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            process = stack.enter_context(scratch.start("dask", *arguments, *local, **silent))
            stack.callback(process.kill)
            return process

        start("scheduler", f"--port={port}")
        options = ("worker", address, "--nthreads=1", "--no-nanny")
        yield address, [start(*options, f"--name=worker-{i}") for i in range(2)]


def _stored_once(scratch: Scratch, commits: Sequence[str]) -> bool:
    documents = [json.loads(data) for data in scratch.stored().values()]
    stored = [d["commit_hash"] for d in documents if all(row[0] for row in d["results"].values())]
    print(f"{len(stored)} results for {len(commits)} commits")
    return sorted(stored) == sorted(commits)


def _wait_until(condition: Callable[[], object], process: subprocess.Popen[str]) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not condition():
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            raise RuntimeError(f"the run never got that far:\n{process.communicate()[1]}")
        time.sleep(0.05)
