"""Writes modules of 37 functions, in Python and torch, with one slowdown of a chosen kind."""

import random
import timeit
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

KINDS = ("more calls", "slower body", "not the hottest", "moved", "renamed", "extra op", "strided")
_CALL_SECONDS, _STAGES, _LEAVES, _CALLS = 0.004, 6, 30, 4
_HEADER = """\
import re

import torch
from torch.nn import functional

WORDS = [str(i * 7919 % 101) for i in range(40)]
TEXT = " ".join(WORDS)
X, BLOCK = torch.ones(32, 32), torch.ones(64, 128)
"""
_BODIES = (
    "total = len(WORDS) * i % 7 + (i & 3) * (i >> 1)",
    "dict(zip(WORDS, WORDS))",
    "sorted(WORDS)",
    "re.findall('1.', TEXT)",
    "X @ X",
    "TEXT.upper().split()",
    "X.tanh() + X",
)
_CLONE = "BLOCK.clone()"
_NORM = "functional.layer_norm(rows, (64,))"


@dataclass(frozen=True)
class _Leaf:
    name: str
    body: str
    repeats: int
    calls: int = _CALLS
    first: str = "pass"
    is_elsewhere: bool = False

    def source(self) -> str:
        loop = f"    for i in range({self.repeats}):\n        {self.body}\n"
        return f"\n\ndef {self.name}():\n    {self.first}\n{loop}"


@dataclass(frozen=True)
class Plant:
    base: dict[str, str]  # source by module
    head: dict[str, str]
    cause: str = ""  # the function
    op: str = ""  # the torch op that should be named too
    kind: str = "none"


def plant(module: str, kind: str | None, size: float, chance: random.Random) -> Plant:
    """`size` is the slowdown that it aims at, from this machine's timings of the parts."""
    weights = [1 / rank for rank in range(1, _LEAVES + 1)]
    leaves = []
    for i, weight in enumerate(weights):
        body, seconds = chance.choice(_BODIES), _CALL_SECONDS * weight / sum(weights) / _CALLS
        leaves.append(_Leaf(f"work_{i}", body, max(round(seconds / _cost(body)), 1)))
    extra = size * sum(each.calls * each.repeats * _cost(each.body) for each in leaves)
    index = 0 if kind == "slower body" else chance.randrange(3, _LEAVES)
    old = leaves[index]
    new = replace(old, repeats=old.repeats + round(extra / _CALLS / _cost(old.body)))
    op = ""
    match kind:
        case None:
            return Plant(_sources(module, leaves), _sources(module, leaves))
        case "more calls":
            new = replace(old, calls=_CALLS + round(extra / old.repeats / _cost(old.body)))
        case "moved":
            new = replace(new, is_elsewhere=True)
        case "renamed":
            new = replace(new, name="reworked")
        case "extra op":
            op, clones = "aten::clone", round(extra / _CALLS / _cost(_CLONE))
            new = replace(old, first=f"for _ in range({clones}): {_CLONE}")
        case "strided":
            op, copy = "aten::layer_norm", _cost("BLOCK.t().contiguous()")
            first = "rows = BLOCK.t().contiguous()"
            old = _Leaf(old.name, _NORM, 1 + round(extra / copy), 1, first)
            new = replace(old, first="rows = BLOCK.t()")
    base, head = (_sources(module, [*leaves[:index], x, *leaves[index + 1 :]]) for x in (old, new))
    home = f"{module}_parts" if new.is_elsewhere else module
    return Plant(base, head, f"planted.{home}.{new.name}", op, kind)


def _sources(module: str, leaves: list[_Leaf]) -> dict[str, str]:
    own, parts = (
        "".join(each.source() for each in leaves if each.is_elsewhere == there)
        for there in (False, True)
    )
    for stage in range(_STAGES):
        own += f"\n\ndef stage_{stage}():\n" + "".join(
            f"    for _ in range({each.calls}):\n        {each.name}()\n"
            for each in leaves[stage::_STAGES]
        )
    own += "\n\ndef run():\n" + "".join(f"    stage_{stage}()\n" for stage in range(_STAGES))
    imports = f"from planted.{module}_parts import *\n"
    return {module: imports + own, f"{module}_parts": _HEADER + parts}


@cache
def _cost(statement: str) -> float:
    """The best of many short runs."""
    names: dict[str, Any] = {"i": 5}
    exec(f"{_HEADER}torch.set_num_threads(1)", names)
    return min(timeit.repeat(statement, number=20, repeat=300, globals=names)) / 20
