"""Orders a row's work as sweeps along it. Each needs only the reductions of those before it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fused.formula.expressions import Expr, in_order
from fused.formula.formulas import Window
from fused.formula.primitives import cost_of

FOLDS = ("sum", "max")
# In instructions. A cheaper value is computed again, which is faster than storing and loading it.
_WORTH_KEEPING = 12


class Write(NamedTuple):
    """One piece of one row of an output."""

    tensor: int
    window: Window
    value: Expr
    width: int  # of the whole row
    is_total: bool  # It is added to those of other rows.


@dataclass
class Sweep:
    count: int
    folds: list[Expr] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    keeps: list[Expr] = field(default_factory=list)  # for later sweeps
    computed: list[Expr] = field(default_factory=list)  # at each position, in order
    recalled: list[Expr] = field(default_factory=list)  # from earlier sweeps

    @property
    def results(self) -> list[Expr]:
        return [*(fold.args[0] for fold in self.folds), *(write.value for write in self.writes)]

    @property
    def cost(self) -> int:
        return cost_of(self.computed) + len(self.results)


def _is_row_wide(expr: Expr) -> bool:
    return not expr.shape


def schedule(writes: Sequence[Write], may_keep: bool) -> list[Sweep]:
    """A write of one column is in no sweep."""
    depth: dict[Expr, int] = {}
    sweeps: dict[tuple[int, int], Sweep] = {}
    for expr in in_order(write.value for write in writes):
        depth[expr] = max((depth[operand] for operand in expr.args), default=0)
        if expr.op in FOLDS:
            sweeps.setdefault((depth[expr], expr.attr), Sweep(expr.attr)).folds.append(expr)
            depth[expr] += 1
    for write in writes:
        if (count := write.window.count) > 1:
            sweeps.setdefault((depth[write.value], count), Sweep(count)).writes.append(write)
    # By depth alone, so that the order, and so the source, does not depend on the sizes.
    ordered = [sweeps[key] for key in sorted(sweeps, key=lambda key: key[0])]
    makers: dict[Expr, Sweep] = {}
    for sweep in ordered:
        _fill(sweep, makers)
        if may_keep:
            makers = dict.fromkeys(sweep.computed, sweep) | makers
    return ordered


def _fill(sweep: Sweep, makers: dict[Expr, Sweep]) -> None:
    def is_recalled(expr: Expr) -> bool:
        if expr not in makers:
            return False
        needed = in_order([expr], stop=_is_row_wide)
        return cost_of([each for each in needed if each.shape]) >= _WORTH_KEEPING

    for expr in in_order(sweep.results, stop=lambda e: _is_row_wide(e) or is_recalled(e)):
        if is_recalled(expr):
            sweep.recalled.append(expr)
            if expr not in makers[expr].keeps:
                makers[expr].keeps.append(expr)
        elif expr.shape:
            sweep.computed.append(expr)
