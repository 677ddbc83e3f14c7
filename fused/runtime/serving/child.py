"""Runs a function in a forked copy of this process, which is then thrown away.

Tracing patches torch for the whole process, and runs the model's code again. In a child, no other
thread sees that, and whatever the code writes goes with the child.
"""

import ctypes
import gc
import io
import mmap
import os
import pickle
import resource
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn, TypeVar

import torch

from fused.errors import FusedError, IncompleteError, summary
from fused.graph.following import trust
from fused.graph.following.stores import module_name
from fused.runtime.weights import pages

# A child inherits the locks that other threads held at the fork, and might wait for one for ever.
_LONGEST_IDLE_SECONDS = 15
_LONGEST_BUILD_SECONDS = 900
# Python's audit events.
_OUTWARD = ("os.", "socket.", "subprocess.", "sqlite3.", "syslog.")
_INWARD = {"os.listdir", "os.scandir", "os.walk", "os.putenv", "os.unsetenv"}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_Result = TypeVar("_Result")
_running: set[int] = set()
is_this_process = False


class ChildError(IncompleteError):
    """The child gave no result."""


def run(task: Callable[[], _Result], on_fork: Callable[[], None] = lambda: None) -> _Result:
    """What the task returns there. Our own errors are raised here too."""
    reader, writer = Pipe(duplex=False)
    with reader:
        with writer:
            try:
                pid = os.fork()
            except OSError as error:
                raise ChildError(f"no process could be started ({error.strerror})") from None
            if pid == 0:
                _serve(task, writer)
        _running.add(pid)
        try:
            on_fork()
            failure, result = pickle.loads(reader.recv_bytes())
        except EOFError:
            raise ChildError("the process that captures the model has crashed or hung") from None
        except BaseException:
            _kill(pid)
            raise
        finally:
            with suppress(ChildProcessError):  # The program may collect all children itself.
                os.waitpid(pid, 0)
            _running.discard(pid)
    if failure is not None:
        raise failure(result)
    return result  # type: ignore[no-any-return]


def kill_all() -> None:
    for pid in list(_running):
        _kill(pid)


def _kill(pid: int) -> None:
    for kill in (os.killpg, os.kill):  # It has no group yet at its very start.
        with suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)


def _serve(task: Callable[[], Any], writer: Connection) -> NoReturn:
    try:
        _isolate(writer.fileno())
        try:
            reply = pickle.dumps((None, task()))
        except FusedError as error:
            reply = pickle.dumps((type(error), str(error)))
        except Exception as error:
            reply = pickle.dumps((ChildError, f"capturing failed with {summary(error)}"))
        writer.send_bytes(reply)
    finally:
        os._exit(0)


def _isolate(kept: int) -> None:
    """Cut the child off from all that it shares with the program, but for one descriptor."""
    global is_this_process
    is_this_process = True
    sys.setprofile(None)
    gc.freeze()  # The program's garbage may have finalisers, such as one that deletes a folder.
    os.setpgid(0, 0)  # Ctrl-C is for the program.
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in {int(entry.name) for entry in Path("/dev/fd").iterdir()} - {kept, null}:
        os.dup2(null, descriptor)
    sys.stdout = sys.stderr = io.StringIO()
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)) or number == signal.SIGALRM:
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.alarm(_LONGEST_BUILD_SECONDS)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for each in pages.mappings():
        if each.is_shared and "w" in each.permissions:
            size = ctypes.c_size_t(each.end - each.start)
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(each.start), size, mmap.PROT_READ)
    if bars := sys.modules.get("tqdm.std"):
        # The tracer makes a hidden progress bar, whose usual lock lies in that shared memory.
        bars.tqdm.set_lock(threading.RLock())
    torch.set_num_threads(1)  # A pool's threads are not forked.
    sys.addaudithook(_forbid_effects)


def _forbid_effects(event: str, details: tuple[Any, ...]) -> None:
    """For the code that no observer stops: a custom op, a `finally` block, a thread."""
    if event == "open":
        has_effect = not isinstance(details[0], int) and details[2] & _WRITING
    else:
        has_effect = event.startswith(_OUTWARD) and event not in _INWARD
    if has_effect and not _is_for_a_tool(sys._getframe(1)):
        raise PermissionError(f"a capture may not repeat its effects ({event})")


def _is_for_a_tool(innermost: FrameType) -> bool:
    """As opposed to the model. Imports, builds and the tracer have files of their own."""
    is_direct = True
    for frame, _ in traceback.walk_stack(innermost):
        module, file = module_name(frame.f_globals), frame.f_code.co_filename
        if module.startswith(("importlib._bootstrap", "fused.launch.")):
            return True
        if not trust.is_standard(file):
            if trust.trust_in(module, file) is trust.Trust.OPAQUE:
                return is_direct
            is_direct = False
    return False


@contextmanager
def ended_if_idle() -> Iterator[None]:
    """For work that waits for nothing. Each bit of processor time puts the end off."""
    if not is_this_process:
        yield
        return
    parent, is_done = os.getppid(), threading.Event()

    def put_off_the_end() -> None:
        """It cannot if the interpreter itself is stuck."""
        used = time.process_time()
        while not is_done.wait(_LONGEST_IDLE_SECONDS / 30):
            if os.getppid() != parent:  # The program has been killed.
                os._exit(0)
            if (now := time.process_time() - time.thread_time()) > used + 0.01:
                used = now
                signal.alarm(_LONGEST_IDLE_SECONDS)

    signal.alarm(_LONGEST_IDLE_SECONDS)
    (watchdog := threading.Thread(target=put_off_the_end)).start()
    try:
        yield
    finally:
        is_done.set()
        watchdog.join()
        signal.alarm(_LONGEST_BUILD_SECONDS)


os.register_at_fork(after_in_child=_running.clear)
