"""The tree of calls that one call makes, which cProfile does not keep.

Tracing in Python is slow, so its times only say how a function's time divides among its callers.
"""

from __future__ import annotations

import sys
import tracemalloc
from types import CodeType, FrameType
from typing import Any

from ..meter import REAL
from .names import Names

_MOST_NODES, _LONGEST_SECONDS = 20_000, 1.5


class _Node:
    __slots__ = ("calls", "children", "code", "own", "parent")

    def __init__(self, code: CodeType | None, parent: int) -> None:
        self.code, self.parent, self.calls, self.own = code, parent, 0, 0.0
        self.children: dict[int, int] = {}


class StackTracer:
    """With `in_bytes`, a function's amount is how far it raised the memory that Python traces."""

    def __init__(self, in_bytes: bool = False) -> None:
        self._in_bytes = in_bytes
        self._nodes = [_Node(None, -1)]
        self._open = [0]
        self._last = self._deadline = 0.0
        self.is_whole = True
        # Held here: if it removes itself during a collection, Python 3.11 still calls it once.
        self._hook = self._on_event

    def start(self) -> None:
        if self._in_bytes:
            tracemalloc.start()
        self._deadline = REAL.now() + _LONGEST_SECONDS * (3 if self._in_bytes else 1)
        self._restart_meter()
        sys.setprofile(self._hook)

    def stop(self) -> None:
        sys.setprofile(None)
        if self._in_bytes:
            tracemalloc.stop()

    def tree(self, names: Names) -> list[list[Any]]:
        """Rows of a name, the parent's row or -1, calls and own amount. Parents come first."""
        return [
            [names.of(node.code), node.parent - 1, node.calls, node.own]
            for node in self._nodes
            if node.code
        ]

    def _on_event(self, frame: FrameType, event: str, _: object) -> None:
        if event not in ("call", "return"):
            return
        now = REAL.now()
        reading = tracemalloc.get_traced_memory()[1] if self._in_bytes else now
        self._nodes[self._open[-1]].own += reading - self._last
        if now > self._deadline or len(self._nodes) > _MOST_NODES:
            sys.setprofile(None)
            self.is_whole = False
        elif event == "call":
            self._enter(frame.f_code)
        elif len(self._open) > 1:
            self._open.pop()
        self._restart_meter()

    def _enter(self, code: CodeType) -> None:
        index = self._open[-1]
        node = self._nodes[index]
        if code is _STOP:
            index = 0
        elif code is not node.code:  # A function that calls itself stays one frame.
            if id(code) not in node.children:
                node.children[id(code)] = len(self._nodes)
                self._nodes.append(_Node(code, index))
            index = node.children[id(code)]
        self._nodes[index].calls += 1
        self._open.append(index)

    def _restart_meter(self) -> None:
        if self._in_bytes:
            tracemalloc.reset_peak()
        self._last = tracemalloc.get_traced_memory()[0] if self._in_bytes else REAL.now()


_STOP = StackTracer.stop.__code__
