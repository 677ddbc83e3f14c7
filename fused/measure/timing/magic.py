"""The `%%race` cell magic, which `%load_ext fused` installs."""

import ast
import re
from typing import Any

from fused.errors import UsageError
from fused.measure.timing.race import Contender, race
from fused.perf.comparison.comparison import Comparison

_NAMED = re.compile(r"([A-Za-z_][\w.+-]*):\s+(.+)")


def register(shell: Any) -> None:
    def race_magic(line: str, cell: str) -> Comparison:
        """Time each line of the cell against the first. A line may begin with `name:`.

        %%race 2
        loop: sum(i * i for i in data)
        numpy: array @ array

        The optional argument is the number of seconds to spend.
        """
        return race_cell(line, cell, shell.user_ns)

    shell.register_magic_function(race_magic, "cell", "race")


def race_cell(line: str, cell: str, namespace: dict[str, Any]) -> Comparison:
    try:
        seconds = float(line.strip() or 1)
    except ValueError:
        raise UsageError(f"%%race takes a number of seconds, not {line.strip()!r}") from None
    entries = []
    for text in map(str.strip, cell.splitlines()):
        if text and not text.startswith("#"):
            name, code = match.groups() if (match := _NAMED.fullmatch(text)) else (text, text)
            entries.append({name: _as_function(code, namespace)})
    return race(*entries, seconds=seconds)


def _as_function(code: str, namespace: dict[str, Any]) -> Contender:
    """As in `%timeit`, the line is a function's body, so that `exec` itself is not timed."""
    module = ast.parse("def contender(): pass")
    definition = module.body[0]
    assert isinstance(definition, ast.FunctionDef)
    definition.body = ast.parse(code).body
    scope: dict[str, Contender] = {}
    exec(compile(module, "<race>", "exec"), namespace, scope)
    return scope["contender"]
