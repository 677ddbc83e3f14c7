"""Imports a fork parent's libraries, and keeps them out of sight until a suite asks for them."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from . import imports, process
from .imports import Preloaded, Variables
from .suite import Message


class Preloader:
    def __init__(self) -> None:
        self.preloaded: list[Preloaded] = []
        self._sought = {"sitecustomize"}
        self._owners: dict[str, Preloaded | None] = dict.fromkeys(
            map(imports.top_level, sys.modules)
        )
        self._variables: Variables = {}  # as the last step left them

    def load(self, steps: list[Message], on_step: Callable[[int], object]) -> None:
        """Those that it lacks. Exits at one that fails or that no child could inherit."""
        start = dict(os.environ)
        imports.apply(self._variables)
        for earlier in self.preloaded:
            sys.modules.update(earlier.modules)
        stop = imports.intercept(self._note)
        for step in steps[len(self.preloaded) :]:
            on_step(len(self.preloaded))
            self._import(step)
        stop()
        for name in list(sys.modules):
            if owner := self._owners[imports.top_level(name)]:
                owner.modules[name] = sys.modules.pop(name)
        self._variables = imports.changes(start)
        imports.apply({name: start.get(name) for name in self._variables})
        for stream in (sys.stdout, sys.stderr):
            stream.flush()

    def _note(self, name: str, proceed: Callable[[], Any]) -> Any:
        self._sought.add(imports.top_level(name))
        return proceed()

    def _import(self, step: Message) -> None:
        earlier = self.preloaded[-1].variables if self.preloaded else {}
        imports.apply(dict(step["variables"].items() - earlier.items()))
        before = dict(os.environ)
        for name in step["modules"]:
            importlib.import_module(name)
        if not process.can_fork():
            os._exit(1)
        loaded = Preloaded(step["variables"], imports.changes(before), self._sought)
        self.preloaded.append(loaded)
        self._sought = set()
        for name in list(sys.modules):
            is_kept = imports.is_standard(name) or name.startswith("__")
            self._owners.setdefault(imports.top_level(name), None if is_kept else loaded)
