"""Names a function in a way that does not depend on where its revision was built."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from pathlib import PurePath
from types import CodeType
from typing import Any

ROOT = "(the case)"
_MOST_WORDS = 200
_NOTEBOOK = "/ipykernel_"  # in the name of the file that Jupyter makes up for a cell


def enter(call: Callable[[], object]) -> None:
    """The root of every profile. It has the time of a case that is native code and nothing else."""
    call()


class Names:
    def __init__(self) -> None:
        self._names: dict[int, tuple[str, CodeType]] = {}  # by id, since hashing code is slow
        self._modules: dict[str, str] = {}
        self._modules_seen = 0
        self._by_place: dict[tuple[str, str], list[tuple[int, str]]] = {}
        self._fresh: dict[str, dict[str, Any]] = {}
        self._described: set[str] = set()

    def of(self, code: CodeType) -> str:
        """`package.module.Class.method`. A function's lambdas share one name."""
        if id(code) not in self._names:
            self._names[id(code)] = self._name(code), code
        return self._names[id(code)][0]

    def at(self, file: str, line: int, function: str) -> str:
        """The name of a function that has been seen, from a line of a traceback."""
        before = [each for each in self._by_place.get((file, function), ()) if each[0] <= line]
        return max(before)[1] if before else f"{self._module(file)}.{function}"

    def short_path(self, file: str) -> str:
        if _NOTEBOOK in file:
            return "cell"
        parts = self._module(file).count(".") + 1 + file.endswith("__init__.py")
        return "/".join(PurePath(file).parts[-parts:])

    def take_descriptions(self) -> dict[str, dict[str, Any]]:
        """Of the functions that have been named since the last time."""
        fresh, self._fresh = self._fresh, {}
        return fresh

    def _name(self, code: CodeType) -> str:
        if code is enter.__code__:
            return ROOT
        file, line = code.co_filename, code.co_firstlineno
        own = getattr(code, "co_qualname", code.co_name).replace(".<locals>", "")
        name = f"{self._module(file)}.{own}"
        self._by_place.setdefault((file, code.co_name), []).append((line, name))
        if name not in self._described:
            self._described.add(name)
            plain = (repr(c)[:40] for c in code.co_consts if isinstance(c, int | float | str))
            words = [*code.co_names, *code.co_varnames, *plain][:_MOST_WORDS]
            place = {"file": file, "path": self.short_path(file), "line": line}
            self._fresh[name] = {**place, "qualified": own, "words": words}
        return name

    def _module(self, file: str) -> str:
        if file not in self._modules and len(sys.modules) != self._modules_seen:
            self._modules_seen = len(sys.modules)
            for name, module in list(sys.modules.items()):
                about = getattr(module, "__dict__", {})
                if isinstance(home := about.get("__file__"), str):
                    self._modules.setdefault(home, str(about.get("__name__", name)))
        if file not in self._modules and _NOTEBOOK in file:
            return "__main__"
        if file not in self._modules and not PurePath(file).is_absolute():
            return re.sub(r"[-. ]?\d+", "", file)  # Generated code is numbered as it is made.
        return self._modules.get(file) or PurePath(file).stem
