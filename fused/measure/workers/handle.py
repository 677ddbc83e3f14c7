"""A built revision, as something that lists its cases and runs them a turn at a time."""

import os
import re
import signal
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from fused.measure.project.build import Build
from fused.measure.project.pytest_tree import tree_with_todays_tests
from fused.measure.project.repository import digest
from fused.measure.project.settings import SuiteKind
from fused.measure.project.virtualenv import log_tail, remove
from fused.measure.project.watchdog import Watchdog
from fused.measure.workers.connection import Connection, Message, WorkerError
from fused.perf.comparison.model import Memory

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
# A short timeout meant for benchmarks must not fail a cold import of a large library.
_LEAST_IMPORT_TIMEOUT = 60.0
# Tensor memory is exact if two processes agree on it.
_MEMORY_PROBES = 2


class SkippedError(Exception):
    """The benchmark declined to run, in one of asv's or pytest's ways."""


@dataclass(frozen=True)
class SuiteCase:
    name: str  # its identity, in every process and run
    module: str  # what has to be loaded for it: a module, a test file or a command
    benchmark: str  # its name without the parameters
    index: int  # asv's position for these parameters
    params: dict[str, str]
    type: str
    unit: str
    timeout: float | None
    cache_key: str | None
    cache_timeout: float | None
    higher_is_better: bool | None

    @property
    def is_control(self) -> bool:
        """Whether it times code that no revision changes, to show the machine's own shifts."""
        return self.params.get("impl") == "control"

    @property
    def device(self) -> str:
        return "cuda" if self.params.get("device", "").startswith("cuda") else "cpu"


@dataclass
class Suite:
    """What one revision makes of today's benchmarks."""

    cases: dict[str, SuiteCase] = field(default_factory=dict)
    benchmarks: dict[str, dict[str, Any]] = field(default_factory=dict)  # asv's benchmarks.json
    broken: dict[str, WorkerError] = field(default_factory=dict)  # by module


@dataclass
class CaseDetails:
    """What running a case has shown, besides its values."""

    memory: list[Memory | None] = field(default_factory=list)  # by process
    group: str | None = None
    extra_info: dict[str, str] = field(default_factory=dict)

    @property
    def wants_probe(self) -> bool:
        return len(self.memory) < _MEMORY_PROBES and None not in self.memory


class Worker:
    """Use it in a `with` block, which ends its processes and removes its files."""

    def __init__(self, build: Build, threads: int = 1, *, probes_memory: bool = False) -> None:
        self.build = build
        self.loaded: dict[str, str] = {}  # package -> file, relative to the build
        self.versions: dict[str, str] = {}
        self.shares_process = False  # whether forking was unsafe, so that cases ran in one process
        # The matrix's count outranks ours, and needs as many cores.
        asked = build.variables.get("OMP_NUM_THREADS", "")
        self.threads = max(int(asked), 1) if asked.isdigit() else threads
        self.threads_used: set[int] = set()
        self.details: dict[str, CaseDetails] = defaultdict(CaseDetails)
        self._probes_memory = probes_memory
        self._suite = _describe_suite(build)
        self._scratch = Path(tempfile.mkdtemp(prefix="fused-worker-")).resolve()
        self._watchdog = Watchdog("rm", "-rf", "--", self._scratch)
        self._case = ""
        self._connection: Connection | None = None
        self._modules: Sequence[str] = ()
        self._avoid: Sequence[str] = ()  # modules whose import failed, perhaps fatally
        self._hash_seed = 0
        self._caches: dict[str, Exception | None] = {}
        config = build.project.config
        self._spawns = config.launch_method == "spawn" and config.kind is not SuiteKind.COMMAND
        self._is_ready = self._in_case = self._pauses = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        remove(self._scratch)
        self._watchdog.dismiss()

    def discover(self) -> Suite:
        """Import every module. One that fails, crashes or hangs does not cost the others."""
        suite = Suite()
        while True:
            self._avoid = list(suite.broken)
            self._launch()
            module = None
            try:
                while "ready" not in (message := self._link.receive(self._import_timeout)):
                    module = message.get("importing", module)
                    if "fatal" in message:
                        module = None
                        raise self._fatal(message)
                    if "error" in message:
                        suite.broken[message["module"]] = _error_in(message)
                    suite.cases |= {c["name"]: SuiteCase(**c) for c in message.get("cases", ())}
                    suite.benchmarks |= {b["name"]: b for b in message.get("benchmarks", ())}
            except WorkerError as error:
                if module is None or module == self.build.project.suite.name:
                    raise
                suite.broken[module] = error
            else:
                self._accept(message)
                return suite

    def restart(self, modules: Sequence[str], hash_seed: int) -> None:
        """Begin a new parent process, and so a new memory layout, without waiting for it."""
        self._modules, self._hash_seed = modules, hash_seed
        self._launch()

    def wait_until_ready(self) -> None:
        if self._connection is None or not self._connection.is_open:
            self._launch()
        while not self._is_ready:
            message = self._link.receive(self._import_timeout)
            if "fatal" in message:
                raise self._fatal(message)
            if "ready" in message:
                self._accept(message)

    def prepare(self, case: SuiteCase, timeout: float) -> None:
        """Run the case's `setup_cache`, unless another case that shares it already has."""
        if case.cache_key is None:
            return
        if case.cache_key not in self._caches:
            self._caches[case.cache_key] = None
            try:
                self._begin(case, timeout, cores=[], make_cache=True)
                self._reply(timeout)
                self._end(timeout)
            except (WorkerError, SkippedError) as error:
                self._caches[case.cache_key] = error
        if failure := self._caches[case.cache_key]:
            raise failure

    def open(self, case: SuiteCase, cores: list[int], timeout: float, slow: bool) -> int | None:
        """Set up and warm up. Returns the calls that suit a turn, or None for a single turn."""
        self._begin(case, timeout, cores=cores, slow=slow)
        reply = self._reply(timeout)
        # Its threads may spin while the other side is timed, so it is stopped between turns.
        self._pauses = reply["threaded"]
        if reply["threads"]:
            self.threads_used.add(reply["threads"])
        self._pause(signal.SIGSTOP)
        number: int | None = reply["number"]
        return number

    def turn(self, number: int, timeout: float) -> float:
        self._pause(signal.SIGCONT)
        self._link.send(turn=number)
        value: float = self._reply(timeout)["value"]
        self._pause(signal.SIGSTOP)
        return value

    def close(self, timeout: float) -> None:
        """Tear down the open case, if any, and check whose code it ran."""
        if self._in_case:
            self._pause(signal.SIGCONT)
            details = self.details[self._case]
            probes = self._probes_memory and details.wants_probe
            self._link.send(turn=0, memory=probes)
            reply = self._reply(timeout)
            self._end(timeout)
            self._record(reply)
            found = reply["details"]
            details.group, details.extra_info = found.get("group"), found.get("extra_info", {})
            if probes:
                details.memory.append(Memory(**use) if (use := found.get("memory")) else None)

    def stop(self) -> None:
        self._in_case = self._is_ready = False
        if self._connection:
            self._connection.close()

    @property
    def _link(self) -> Connection:
        assert self._connection is not None
        return self._connection

    @property
    def _import_timeout(self) -> float:
        return float(
            max(self.build.project.config.default_benchmark_timeout, _LEAST_IMPORT_TIMEOUT)
        )

    def _launch(self) -> None:
        self.stop()
        self.build.touch()
        variables = dict.fromkeys(_THREAD_VARIABLES, str(self.threads))
        variables["PYTHONHASHSEED"] = os.environ.get("PYTHONHASHSEED", str(self._hash_seed))
        variables["FUSED_CHECKOUT"] = str(self.build.project.top)
        self._connection = Connection(self.build, self._scratch, variables)
        self._connection.send(
            **self._suite,
            build=str(self.build.folder),
            modules=self._modules,
            avoid=self._avoid,
            packages=self.build.packages,
            fork=not self._spawns,
        )

    def _fatal(self, message: Message) -> WorkerError:
        output = log_tail(self._link.log).strip()
        self.stop()
        return WorkerError(message["error"], message["traceback"] or output)

    def _accept(self, ready: Message) -> None:
        self._is_ready = True
        self.shares_process |= ready["shared"]
        self._record(ready)

    def _record(self, provenance: Message) -> None:
        self.versions |= provenance["versions"]
        for package, file in (provenance["loaded"] | provenance["strays"]).items():
            if not Path(file).is_relative_to(self.build.folder):
                raise WorkerError(
                    f"{package} was imported from {file}, not from the revision; check that "
                    "the build installs it and that the suite leaves sys.path alone"
                )
            self.loaded[package] = str(Path(file).relative_to(self.build.folder.parent))

    def _begin(self, case: SuiteCase, timeout: float, **request: object) -> None:
        self.wait_until_ready()
        self._case = case.name
        # As in asv, a case's folder is empty but for what its setup_cache left there.
        folder = self._scratch / digest(case.cache_key)
        if case.cache_key is None:
            remove(folder)
        folder.mkdir(exist_ok=True)
        self._link.log.write_bytes(b"")
        self._link.send(case=case.name, folder=str(folder), **request)
        self._link.active_pid = self._reply(timeout)["pid"]
        self._in_case = True

    def _reply(self, timeout: float) -> Message:
        was_in_case, self._in_case = self._in_case, False
        message = self._link.receive(timeout)
        if "exit" in message:
            raise self._link.crash(message["exit"])
        if "error" in message or "skipped" in message:
            self._end(timeout)
            if "error" in message:
                raise _error_in(message)
            # asv_runner gives a setup's reason only by printing it.
            printed = re.search(r"asv: skipped: \w+\(['\"](.*)['\"]\)", log_tail(self._link.log))
            raise SkippedError(printed[1] if printed else message["skipped"])
        self._in_case = was_in_case
        return message

    def _end(self, timeout: float) -> None:
        self._in_case = False
        self._link.receive(timeout)
        if self._spawns:
            self.stop()

    def _pause(self, number: signal.Signals) -> None:
        if self._pauses:
            self._link.signal(number)


def _describe_suite(build: Build) -> Message:
    """What the worker's suite is told. `forbidden` is a folder that no module may come from."""
    project, config = build.project, build.project.config
    about: Message = {"kind": config.kind, "checkout": str(project.suite), "forbidden": None}
    if config.kind is SuiteKind.ASV:
        return about | {"folder": str(project.suite)}
    if config.kind is SuiteKind.COMMAND:
        folder = build.folder / "project" / config.run_in
        return about | {"folder": str(folder.resolve()), "commands": config.run}
    tree = tree_with_todays_tests(build)
    folder = tree if project.has_own_suite_repo else (tree / config.run_in).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    targets = [target.partition("::") for target in config.pytest]
    return about | {
        "folder": str(folder),
        "targets": [
            os.path.relpath(tree / file, folder) + "".join(node) for file, *node in targets
        ],
        "arguments": [f"--confcutdir={tree}", *config.pytest_args],
        "forbidden": str(project.top),
    }


def _error_in(message: Message) -> WorkerError:
    return WorkerError(message["error"], message["traceback"])
