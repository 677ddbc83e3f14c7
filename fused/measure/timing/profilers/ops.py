"""The torch ops that a call makes itself, each with all that it does inside."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..memory import legacy_profiler
from .names import ROOT, Names, enter

# Other ranges, such as an optimiser's step or a node of autograd, only hold ops.
_OP = re.compile(r"(?!profiler::)\w+::\w+")
_FRAME = re.compile(r"(.*)\((\d+)\): (.*)")
_OUR_FOLDERS = (f"{Path(__file__).parents[2]}/", "/fused/runtime/")


@dataclass
class _Op:
    name: str
    start: Any  # the profiler's event
    seconds: float = 0
    size: int = 0
    allocations: int = 0


class OpWatcher:
    """Looking up an op's line takes longer than most ops do, so only one call does that."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._callers: dict[str, list[str]] = {}  # of each op's first call, its second, and so on

    def sites(self, call: Callable[[], object]) -> list[list[Any]]:
        """Rows of an op, its caller, the line, its inputs' shapes and a count."""
        found: Counter[tuple[str, ...]] = Counter()
        self._callers = {}
        for op in _record(call, with_stack=True, record_shapes=True):
            caller, line = self._site(op.start.stack())
            shapes = ", ".join("×".join(map(str, shape)) for shape in op.start.shapes() if shape)
            self._callers.setdefault(op.name, []).append(caller)
            found[op.name, caller, line, shapes] += 1
        return [[*key, count] for key, count in found.items()]

    def times(self, call: Callable[[], object]) -> list[list[Any]]:
        """Rows of an op, its caller, seconds, calls, bytes and allocations."""
        totals: dict[tuple[str, str], list[float]] = {}
        seen: Counter[str] = Counter()
        for op in _record(call):
            callers = self._callers.get(op.name, [ROOT])
            row = totals.setdefault((op.name, callers[seen[op.name] % len(callers)]), [0] * 4)
            seen[op.name] += 1
            for i, amount in enumerate((op.seconds, 1, op.size, op.allocations)):
                row[i] += amount
        return [[*key, *row] for key, row in totals.items()]

    def _site(self, stack: list[str]) -> tuple[str, str]:
        """The innermost frame that is neither torch's nor ours."""
        torch_folder = f"{sys.modules['torch'].__path__[0]}/"
        for frame in filter(None, map(_FRAME.fullmatch, stack)):
            file, line, function = frame[1], int(frame[2]), frame[3]
            if file == enter.__code__.co_filename:
                break
            if file != "<string>" and not any(f in file for f in (torch_folder, *_OUR_FOLDERS)):
                place = f"{self._names.short_path(file)}:{line}"
                return self._names.at(file, line, function), place
        return ROOT, ""


def _record(call: Callable[[], object], **options: bool) -> Iterator[_Op]:
    start, stop = legacy_profiler(**options)
    start()
    try:
        enter(call)
    finally:
        by_thread = stop()
    for events in by_thread:
        op = None
        for event in events:
            kind = str(event.kind())
            if op is None:
                if kind == "push" and _OP.fullmatch(event.name()):
                    op = _Op(event.name(), event)
            elif kind == "memory_alloc":
                if (size := event.cpu_memory_usage() + event.cuda_memory_usage()) > 0:
                    op.size, op.allocations = op.size + size, op.allocations + 1
            elif kind == "pop" and event.handle() == op.start.handle():
                op.seconds = op.start.cpu_elapsed_us(event) / 1e6
                yield op
                op = None
