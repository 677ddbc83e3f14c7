"""Whether a function's source differs between two builds."""

import ast
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from fused.perf.profiles.samples import Function

_LARGEST_SOURCE = 2**21


class Edits:
    """Comments and layout do not count. The builds have the same files at the same places."""

    def __init__(self, base: Path, head: Path) -> None:
        self._folders = base, head
        self._definitions = cache(_definitions)
        self._source = cache(_source)

    def touch(self, base: Function | None, head: Function | None) -> bool:
        """Either is None if it did not run on that side, where it may exist all the same."""
        base, head = base or self._twin(head, 1), head or self._twin(base, 0)
        if not (base and head) or self._source(base.file) == self._source(head.file):
            return False
        return self._code(base) != self._code(head)

    def _code(self, function: Function) -> list[str] | None:
        """A lambda or a comprehension is part of the function around it."""
        name = function.qualified.partition("<")[0].removesuffix(".")
        return self._definitions(self._source(function.file)).get(name)

    def _twin(self, function: Function | None, side: int) -> Function | None:
        own, other = self._folders[side], self._folders[1 - side]
        if function is None or not Path(function.file).is_relative_to(own):
            return None
        file = other / Path(function.file).relative_to(own)
        return Function(str(file), function.path, function.line, function.qualified, [])


def _source(file: str) -> bytes:
    try:
        return Path(file).read_bytes() if Path(file).stat().st_size < _LARGEST_SOURCE else b""
    except OSError:
        return b""


def _definitions(source: bytes) -> dict[str, list[str]]:
    """By qualified name, and by bare name, which is all that Python 3.10 gives."""
    try:
        module = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return {}
    kinds = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
    found = {"": [ast.dump(each) for each in module.body if not isinstance(each, kinds)]}
    for name, node in _walk(module, ""):
        if ast.get_docstring(node) is not None:
            del node.body[0]
        found.setdefault(name, []).append(ast.dump(node))
    bare = {name.rpartition(".")[2]: each for name, each in found.items()}
    return bare | found


def _walk(
    node: ast.AST, prefix: str
) -> Iterator[tuple[str, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield from _walk(child, f"{prefix}{child.name}.")
            yield prefix + child.name, child
        elif not isinstance(child, ast.expr):
            yield from _walk(child, prefix)
