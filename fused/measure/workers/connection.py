"""The controller's end of one worker process: messages in and out, and how it died."""

import contextlib
import importlib.util
import json
import os
import select
import signal
import subprocess
import time
from pathlib import Path
from typing import Any

from fused.measure.project.build import Build
from fused.measure.project.virtualenv import log_tail
from fused.measure.project.watchdog import ProcessGroup

Message = dict[str, Any]

# The worker's code is imported under this name, so that `fused` stays free for the revision.
_ALIAS = "_fused_worker"
_BOOTSTRAP = (
    "import sys; sys.path = [*filter(None, sys.path), sys.argv[1]]; "
    f"from {_ALIAS}.measure.workers.child.server import main; main()"
)
_POLL_SECONDS = 0.2


class WorkerError(Exception):
    """A case, or a module of the suite, raised, crashed or hung."""

    def __init__(self, summary: str, traceback: str = "") -> None:
        super().__init__(summary)
        self.traceback = traceback


class WorkerTimeoutError(WorkerError):
    def __init__(self, seconds: float, traceback: str) -> None:
        super().__init__(f"timed out after {seconds:.3g} s", traceback)
        self.seconds = seconds


class Connection:
    def __init__(self, build: Build, scratch: Path, variables: dict[str, str]) -> None:
        self.log = scratch / "output.log"
        self.log.write_bytes(b"")
        self._pending = bytearray()
        support = _link_support(scratch / "support")
        requests, self._requests = os.pipe()
        self._replies, replies = os.pipe()
        command = [str(build.environment.python), "-c", _BOOTSTRAP, str(support)]
        with self.log.open("ab") as output:
            self._process = subprocess.Popen(
                [*command, str(requests), str(replies)],
                cwd=scratch,
                env=build.environment.variables(variables | build.variables),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=(requests, replies),
                # Ctrl-C then reaches only the controller, and one signal ends every descendant.
                start_new_session=True,
            )
        self._group = ProcessGroup(self._process)
        os.close(requests)
        os.close(replies)
        self.is_open = True
        self.active_pid = self._process.pid  # of the process that is running the user's code

    def send(self, **message: Any) -> None:
        data = json.dumps(message).encode() + b"\n"
        # If the worker is dead, the next `receive` says how it died.
        with contextlib.suppress(BrokenPipeError):
            while data:
                data = data[os.write(self._requests, data) :]

    def receive(self, timeout: float) -> Message:
        """The next message. If the worker hangs or dies, close the connection and raise."""
        deadline = time.monotonic() + timeout
        while b"\n" not in self._pending:
            if select.select([self._replies], [], [], _POLL_SECONDS)[0]:
                if chunk := os.read(self._replies, 1 << 16):
                    self._pending += chunk
                    continue
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(_POLL_SECONDS)
            if self._process.poll() is not None:
                self.close()
                raise self.crash(self._process.returncode)
            if time.monotonic() > deadline:
                self.signal(signal.SIGABRT)  # faulthandler then writes where it was stuck.
                time.sleep(_POLL_SECONDS)
                self.close()
                stack = log_tail(self.log).replace("Fatal Python error: Aborted\n\n", "")
                raise WorkerTimeoutError(timeout, _users_frames(stack))
        line, _, self._pending = self._pending.partition(b"\n")
        message: Message = json.loads(line)
        return message

    def crash(self, status: int) -> WorkerError:
        how = f"exited with status {status}"
        if status < 0:
            how = f"crashed ({signal.strsignal(-status)})"
        return WorkerError(how, _users_frames(log_tail(self.log)))

    def signal(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.active_pid, number)

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._group.kill()
            os.close(self._requests)
            os.close(self._replies)


def _link_support(folder: Path) -> Path:
    """A folder for the worker's path, with what it needs and nothing else of this environment."""
    if not folder.exists():
        folder.mkdir()
        (folder / _ALIAS).symlink_to(Path(__file__).parents[2])
        for name in ("asv_runner", "pympler"):
            if (spec := importlib.util.find_spec(name)) and spec.origin:
                (folder / name).symlink_to(Path(spec.origin).parent)
    return folder


def _users_frames(dump: str) -> str:
    noise: tuple[str, ...] = (_ALIAS, "asv_runner", "/_pytest/", "/pluggy/", "<frozen importlib")
    noise += ('File "<string>"', "Extension modules:")
    return "\n".join(line for line in dump.splitlines() if not any(n in line for n in noise))
