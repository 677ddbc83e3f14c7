"""A formula, and as much of a call's layout as its generated source depends on."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from fused.formula import derivatives
from fused.formula.columns import NOTHING, Columns
from fused.formula.expressions import Expr, make
from fused.formula.formulas import ANY_WIDTH, TYPES, Formula, Port, row_shape
from fused.formula.generated import Generated
from fused.formula.printing import Printer
from fused.formula.sweeps import Write


class Access(Enum):
    ALONG = "a value for each column"
    ONCE = "one value for the row"
    SUMMED = "a gradient for each column, summed over rows"


@dataclass(frozen=True)
class Variant:
    """Its tensors are the gradients that are given, then the inputs, then all that it writes."""

    formula: Formula
    axes: int  # outer ones
    accesses: tuple[Access, ...]
    # Backward only: the outputs that have a gradient, and the inputs that want one.
    given: tuple[int, ...] = ()
    wanted: tuple[int, ...] = ()

    @property
    def ports(self) -> list[Port]:
        return ports_of(self.formula, self.given, self.wanted)


def ports_of(formula: Formula, given: Sequence[int], wanted: Sequence[int]) -> list[Port]:
    written = [formula.inputs[k] for k in wanted] if wanted else formula.outputs
    return [*(formula.outputs[k] for k in given), *formula.inputs, *written]


@functools.lru_cache(maxsize=4096)
def generate(variant: Variant) -> Generated:
    formula, ports, accesses = variant.formula, variant.ports, variant.accesses
    first_input = len(variant.given)
    first_written = first_input + len(formula.inputs)
    widths = [
        port.width if formula.row_axes else 1 if access is Access.ONCE else ANY_WIDTH
        for port, access in zip(ports, accesses, strict=True)
    ]
    # An expanded input is read once, but its gradient has every column.
    for place, k in enumerate(variant.wanted):
        widths[first_input + k] = widths[first_written + place]
    read = [make("input", attr=k, shape=row_shape(widths[k])) for k in range(first_written)]
    results = formula.expressions(read[first_input:])
    if variant.wanted:
        results = _gradients(variant, results, read, widths)

    columns = Columns([k for k in range(first_written) if accesses[k] is Access.ONCE])
    writes = [
        Write(k, window, value, widths[k], _is_total(variant, accesses[k]))
        for k, result in enumerate(results, first_written)
        for window, value in columns.pieces(result, widths[k])
    ]
    types = [TYPES[port.dtype] for port in ports]
    widest = max(widths) if formula.is_sliced else ANY_WIDTH
    printer = Printer(types, writes, variant.axes, formula.numbers, widest, not formula.row_axes)
    return printer.generated("backward" if variant.wanted else "forward")


def _is_total(variant: Variant, access: Access) -> bool:
    return bool(variant.wanted) and access is not Access.ALONG


def _gradients(
    variant: Variant, results: Sequence[Expr], read: Sequence[Expr], widths: Sequence[int]
) -> list[Expr]:
    # Without a row of its own, a formula's results all fill the call's, however few inputs do.
    given = [
        (results[k], read[place], widths[place] if variant.formula.row_axes else ANY_WIDTH)
        for place, k in enumerate(variant.given)
    ]
    inputs = [read[len(given) + k] for k in variant.wanted]
    found = derivatives.gradients(given, inputs)
    return [found.get(each, NOTHING) for each in inputs]
