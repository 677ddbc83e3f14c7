"""A traced function, ready to be called: its formulas, and what goes into and out of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fused.formula.op import FormulaOp, op_of
from fused.formula.parts import Result, parts_of


@dataclass(frozen=True)
class Launch:
    op: FormulaOp
    sources: tuple[int, ...]
    numbers: tuple[float, ...]

    def arguments(self, values: Sequence[Any]) -> tuple[Any, ...]:
        return (*[values[k] for k in self.sources], *self.numbers)


@dataclass(frozen=True)
class Program:
    """Its values are numbered: the inputs, and then the outputs of each launch."""

    launches: tuple[Launch, ...]
    results: tuple[int, ...]
    constant: frozenset[int]  # outputs to which no gradient flows

    @classmethod
    def of(cls, results: Sequence[Result], inputs: int) -> "Program":
        places: dict[Result, int] = {}
        launches, constant, count = [], set(), inputs
        for part in parts_of(results):
            given = (x.expr.attr[0] if x.expr.op == "input" else places[x] for x in part.inputs)
            launches.append(Launch(op_of(part.formula.text), tuple(given), part.numbers))
            for result, varies in zip(part.results, part.formula.varies_with, strict=True):
                constant |= set() if varies else {count}
                places[result], count = count, count + 1
        return cls(tuple(launches), tuple(places[r] for r in results), frozenset(constant))

    def __call__(self, values: list[Tensor]) -> list[Tensor]:
        """From the inputs, to whose list it adds."""
        read = values.__getitem__
        for launch in self.launches:
            found = launch.op(*map(read, launch.sources), *launch.numbers)
            values += found if type(found) is tuple else (found,)
        for k in self.constant:
            values[k] = values[k].detach()
        return list(map(read, self.results))
