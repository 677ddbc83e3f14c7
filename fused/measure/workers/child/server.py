"""A worker's side of the protocol: one line of JSON in, one line out.

The worker imports the suite once, and forks for each case, so that no case sees another's state.
The child takes over the pipes until the case is closed. The worker then reports how it ended.
"""

from __future__ import annotations

import gc
import json
import os
import pickle
import sys
import traceback
from pathlib import Path
from typing import Any

from asv_runner._aux import update_sys_path
from asv_runner.benchmarks.mark import SkipNotImplemented

from . import process, suite
from .runners import runner_for

Message = dict[str, Any]
_CACHE_FILE = "cache.pickle"


class Server:
    def __init__(self, requests: int, replies: int) -> None:
        for descriptor in (requests, replies):
            os.set_inheritable(descriptor, False)
        self.requests = os.fdopen(requests, "rb")
        self.replies = os.fdopen(replies, "wb")
        self.cases: dict[str, suite.AsvCase] = {}
        self.options = self.receive()

    def receive(self) -> Message:
        line = self.requests.readline()
        if not line:
            os._exit(0)
        message: Message = json.loads(line)
        return message

    def send(self, **message: Any) -> None:
        for stream in (sys.__stdout__, sys.__stderr__):
            if stream and not stream.closed:
                stream.flush()
        self.replies.write(json.dumps(message, default=repr, skipkeys=True).encode() + b"\n")
        self.replies.flush()

    def serve(self) -> None:
        process.prepare(self.options["suite"])
        self.discover()
        forking = self.options["fork"] and process.can_fork()
        # Or a child's first collection would copy every page of the heap.
        gc.freeze()
        self.send(ready=True, forking=forking, **self.provenance())
        while True:
            request = self.receive()
            if "case" not in request:
                continue  # It was meant for a child that has since died.
            status = 0
            if not forking:
                self.run_case(request)
            elif child := os.fork():
                status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            else:
                try:
                    process.die_with_parent()
                    self.run_case(request)
                finally:
                    os._exit(0)
            self.send(exit=status)

    def discover(self) -> None:
        folder = Path(self.options["suite"])
        update_sys_path(str(folder))
        for module in self.options["modules"] or suite.module_names(folder, folder.name):
            if module in self.options["avoid"]:
                continue
            self.send(importing=module)
            try:
                cases = list(suite.cases_in(module))
            except BaseException as error:
                self.send(module=module, **_failure(error))
                continue
            self.cases.update((case.name, case) for case in cases)
            if not self.options["modules"]:
                self.send(
                    cases=[case.describe() for case in cases],
                    benchmarks=[suite.metadata(case.benchmark) for case in cases if not case.index],
                )

    def provenance(self) -> Message:
        return {"loaded": process.loaded(self.options["packages"]), "versions": process.versions()}

    def run_case(self, request: Message) -> None:
        self.send(pid=os.getpid())
        try:
            if request["case"] not in self.cases:
                raise LookupError(
                    "a new process did not find this case; give its parameters a stable repr"
                )
            case = self.cases[request["case"]]
            process.pin(request["cores"])
            os.chdir(request["folder"])
            if request.get("make_cache"):
                Path(_CACHE_FILE).write_bytes(pickle.dumps(case.benchmark.do_setup_cache()))
            else:
                self.take_turns(case, request["slow"])
        except SkipNotImplemented as reason:
            self.send(skipped=str(reason))
        except BaseException as error:
            self.send(**_failure(error))
        else:
            self.send(**self.provenance())

    def take_turns(self, case: suite.AsvCase, slow: bool) -> None:
        benchmark = case.benchmark
        benchmark.set_param_idx(case.index)
        benchmark._redo_setup_next = False
        if benchmark.setup_cache_key is not None:
            benchmark.set_cache(pickle.loads(Path(_CACHE_FILE).read_bytes()))
        skipped = benchmark.do_setup()
        try:
            if skipped:
                raise SkipNotImplemented
            runner = runner_for(benchmark)
            self.send(number=runner.warm_up(slow), threads=process.has_threads())
            while number := self.receive().get("turn"):
                self.send(value=runner.turn(number))
        except BaseException:
            # A teardown that trips over the wreckage must not hide the cause.
            try:
                benchmark.do_teardown()
            except Exception:
                traceback.print_exc()
            raise
        benchmark.do_teardown()


def _failure(error: BaseException) -> Message:
    """The error and its traceback, starting at the first frame that is the user's."""
    report = traceback.TracebackException.from_exception(error)
    ours = (
        str(Path(__file__).parents[3]),
        "<frozen importlib",
        str(Path(os.__file__).parent / "importlib"),
    )
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    summary = f"{type(error).__name__}: {error}".splitlines()[0].removesuffix(": ")
    return {"error": summary[:200], "traceback": "".join(report.format())}


def main() -> None:
    requests, replies = map(int, sys.argv[-2:])
    del sys.argv[1:]
    Server(requests, replies).serve()
