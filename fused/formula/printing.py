"""Prints what happens to one row. The loops over rows and along them are in csrc/formula/."""

import math
from collections.abc import Iterator, Sequence

import torch

from fused.formula.expressions import Expr, in_order
from fused.formula.generated import Generated, GeneratedKernel
from fused.formula.primitives import PRIMITIVES
from fused.formula.sweeps import FOLDS, Sweep, Write, schedule

_SINKS = {"sum": "Sum", "max": "Largest"}
_CONSTANTS = ("literal", "nothing")
_HEADERS = {False: ("cpu_prelude.h", "cpu.h"), True: ("cuda_prelude.cuh", "cuda.cuh")}


def _float(value: float) -> str:
    if math.isfinite(value):
        return f"{value!r}f"
    return "kInfinity" if value > 0 else "-kInfinity"


def _bool(value: bool) -> str:
    return str(value).lower()


class Printer:
    """`types` are the tensors'. Sizes and offsets go into Args, so that the source has none."""

    def __init__(
        self,
        types: Sequence[str],
        writes: Sequence[Write],
        axes: int,
        numbers: int,
        widest: int,
        cuts_rows: bool,
    ) -> None:
        self._types, self._writes, self._cuts_rows = types, writes, cuts_rows
        self._axes, self._numbers = axes, max(numbers, 1)
        self._spans = [widest]
        self._names: dict[Expr, str] = {}
        self._kept: list[Expr] = []
        self._rows: set[int] = set()
        self._minds_order = False  # Whether a sweep skips elements, or asks where it is.

    def generated(self, direction: str) -> Generated:
        bodies = [self._body(for_cuda) for for_cuda in (False, True)]
        cpu, cuda = (self._file(*body) for body in bodies)
        tensors = len(self._types)
        integers = (tensors + 1) * self._axes + len(self._spans) + 1
        words = (tensors, integers, self._numbers)
        kernel = GeneratedKernel(
            "formula", direction, torch.float32, cpu_source=cpu, cuda_source=cuda, words=words
        )
        return Generated(kernel, tuple(self._spans[1:]), kept=bodies[0][2])

    def _file(self, for_cuda: bool, lines: list[str], kept: int, cost: int, totals: str) -> str:
        prelude, loops = _HEADERS[for_cuda]
        counts = f"kTensors = {len(self._types)}, kAxes = {self._axes}, kSpans = {len(self._spans)}"
        swept = (f"sizeof({t})" if k in self._rows else "0" for k, t in enumerate(self._types))
        swept_bytes = f"constexpr int kSweptBytes[] = {{{', '.join(swept)}}};"
        is_plain = {*self._types} == {"BFloat16"} and not kept and not self._minds_order
        flags = f"kHasFloat32 = {_bool('Float32' in self._types)}"
        flags += f", kReadsPlainBFloat16 = {_bool(is_plain)}"
        return "\n".join(
            [
                f'#include "formula/{prelude}"',
                "",
                "namespace fused {",
                f"constexpr int {counts}, kNumbers = {self._numbers};",
                f"constexpr int kKept = {kept}, kCost = {cost};",
                f"constexpr bool kCutsRows = {_bool(self._cuts_rows)};",
                swept_bytes if for_cuda else f"constexpr bool {flags};",
                f"using Totals = TotalList<{totals}>;",
                "}  // namespace fused",
                "",
                f'#include "formula/{loops}"',
                "",
                "FUSED_INLINE void fused::compute(const Row& row) {",
                *(f"  {line}" for line in lines),
                "}\n",
            ]
        )

    def _body(self, for_cuda: bool) -> tuple[bool, list[str], int, int, str]:
        # A GPU has no scratch row, and arithmetic to spare.
        sweeps = schedule(self._writes, may_keep=not for_cuda)
        self._names, self._rows = {}, set()
        self._kept = [value for sweep in sweeps for value in sweep.keeps]
        fetcher = None if for_cuda else max(reversed(sweeps), key=lambda s: s.cost, default=None)
        reads = (each for sweep in sweeps for each in sweep.computed if each.op == "read")
        fetched = list(dict.fromkeys(each.attr for each in reads if each.attr[1].step == 1))
        lines = [
            line
            for sweep in sweeps
            for line in self._sweep(sweep, fetched if sweep is fetcher else [])
        ]
        for write in self._writes:
            if write.window.count == 1:
                lines += [*self._define([write.value]), self._write_one(write)]
        pointers = [
            f"auto* const t{k} = row.along<{self._types[k]}>({k});" for k in sorted(self._rows)
        ]
        totals = dict.fromkeys(self._total(write) for write in self._writes if write.is_total)
        cost = max((sweep.cost for sweep in sweeps), default=0)
        return for_cuda, pointers + lines, len(self._kept), cost, ", ".join(totals)

    def _span(self, value: int) -> int:
        if value not in self._spans:
            self._spans.append(value)
        return self._spans.index(value)

    def _offset(self, start: int, step: int = 1) -> str:
        return str(start) if start < step else f"row.span({self._span(start)})"

    def _address(self, tensor: int, start: int, step: int) -> str:
        self._rows.add(tensor)
        return f"t{tensor} + {self._offset(start, step)}" if start else f"t{tensor}"

    def _total(self, write: Write) -> str:
        element = f"{self._types[write.tensor]}, {write.tensor}"
        if write.width == 1:
            return f"RowTotal<{element}>"
        return f"ColumnTotal<{element}, {self._span(write.width)}>"

    def _name(self, expr: Expr) -> str:
        return f"splat({_float(expr.attr)})" if expr.op in _CONSTANTS else self._names[expr]

    def _text(self, expr: Expr) -> str:
        if expr.op == "number":
            return f"row.number({expr.attr})"
        if expr.op == "count":
            return f"row.length({self._span(expr.attr)})"
        if expr.op == "once":
            tensor, column = expr.attr
            place = f"{tensor}, {self._offset(column)}" if column else tensor
            return f"row.once<{self._types[tensor]}>({place})"
        if expr.op == "read":
            tensor, (start, _, step) = expr.attr
            self._minds_order |= step != 1
            stepped = "read" if step == 1 else f"template read<{step}>"
            return f"at.{stepped}({self._address(tensor, start, step)})"
        if expr.op == "position":
            start, count, step = expr.attr
            self._minds_order = True
            moved = f"at.position() * {step}.f + " if count > 1 else ""
            return f"{moved}splat(float({self._offset(start)}))"
        return PRIMITIVES[expr.op].source.format(*map(self._name, expr.args))

    def _let(self, expr: Expr, text: str) -> str:
        self._names[expr] = f"{'v' if expr.shape else 'r'}{len(self._names)}"
        return f"const Vec {self._names[expr]} = {text};"

    def _define(self, values: Sequence[Expr]) -> Iterator[str]:
        """Those that are constant along the row, and have no name yet."""
        for expr in in_order(values, stop=lambda each: each in self._names):
            if expr not in self._names and expr.op not in _CONSTANTS:
                assert expr.op not in FOLDS
                yield self._let(expr, self._text(expr))

    def _sweep(self, sweep: Sweep, fetched: Sequence[tuple[int, tuple[int, ...]]]) -> Iterator[str]:
        operands = [*(arg for each in sweep.computed for arg in each.args), *sweep.results]
        yield from self._define([each for each in operands if not each.shape])
        outer_names = dict(self._names)
        inner = [self._let(x, f"at.read(row.kept({self._kept.index(x)}))") for x in sweep.recalled]
        inner += [self._let(expr, self._text(expr)) for expr in sweep.computed]

        folds = {fold: f"fold{len(outer_names)}_{k}" for k, fold in enumerate(sweep.folds)}
        sinks = [([fold.args[0]], name) for fold, name in folds.items()]
        sinks += self._stores(sweep.writes)
        sinks += [([x], f"row.store(row.kept({self._kept.index(x)}))") for x in sweep.keeps]
        sinks += [([], f"row.fetch({k}, {self._address(k, w[0], 1)})") for k, w in fetched]
        results = ", ".join(self._name(value) for values, _ in sinks for value in values)
        self._names = outer_names

        yield from (f"{_SINKS[fold.op]} {name};" for fold, name in folds.items())
        yield f"sweep(row, row.span({self._span(sweep.count)}), [&](auto at) {{"
        yield from (f"  {line}" for line in (*inner, f"return values({results});"))
        yield f"}}, {', '.join(sink for _, sink in sinks)});"
        yield from [self._let(fold, f"{name}.result()") for fold, name in folds.items()]

    def _stores(self, writes: Sequence[Write]) -> Iterator[tuple[list[Expr], str]]:
        pending, is_first = {(w.tensor, w.window.start): w for w in writes}, True
        for place in sorted(pending):
            if (write := pending.pop(place, None)) is None:
                continue
            (tensor, start), step = place, write.window.step
            stepped, odd = f"<{step}>" * (step > 1), pending.get((tensor, start + 1))
            if write.is_total:
                column = f"{tensor}, {self._span(write.width)}, {self._offset(start, step)}"
                yield [write.value], f"row.accumulate{stepped}({column})"
            elif step == 2 and odd is not None and odd.window.step == 2:
                del pending[tensor, start + 1]
                yield (
                    [write.value, odd.value],
                    f"row.store_pairs({self._address(tensor, start, 2)})",
                )
            else:
                address = self._address(tensor, start, step)
                yield [write.value], f"row.store{stepped}({address}{', true' * is_first})"
                is_first = False

    def _write_one(self, write: Write) -> str:
        tensor, value = write.tensor, self._name(write.value)
        if not write.is_total:
            column = self._offset(write.window.start)
            return f"row.put<{self._types[tensor]}>({tensor}, {column}, {value});"
        if write.width == 1:
            return f"row.add_to_total({tensor}, {value});"
        column = f"{tensor}, {self._span(write.width)}, {self._offset(write.window.start)}"
        return f"sweep(row, 1, [&](auto) {{ return values({value}); }}, row.accumulate({column}));"
