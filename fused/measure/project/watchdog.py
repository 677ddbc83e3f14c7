"""Cleans up after this process even if it is killed, when no `finally` runs."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path
from typing import Protocol


class Watchdog:
    """A shell that waits on a pipe from this process, and runs a command if that closes unasked."""

    def __init__(self, *command: str | Path) -> None:
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", 'read -r _ || "$@"', "watchdog", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )

    def dismiss(self) -> None:
        if self._shell.returncode is None:
            self._shell.communicate(b"\n")


class Leader(Protocol):
    pid: int

    def wait(self) -> object: ...


class ProcessGroup:
    """A process that leads a session, and all that it starts. None outlives this process."""

    def __init__(self, leader: Leader) -> None:
        self._leader = leader
        self._watchdog = Watchdog("kill", "-s", "KILL", "--", f"-{leader.pid}")

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._leader.pid, signal.SIGKILL)
        self._watchdog.dismiss()
        self._leader.wait()
