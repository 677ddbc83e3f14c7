"""The results table: a row for each measurement. The package describes its columns."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fused.perf.comparison.model import ComparisonData
from fused.perf.results.commit_order import place
from fused.perf.results.readers.own import runs_of
from fused.perf.results.readers.run import CaseIndex, Run, StoredCase, base_unit
from fused.text.units import higher_is_better

_STATUSES = pd.CategoricalDtype(["ok", "failed", "skipped"])
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?(e[+-]?\d+)?")
# Past this many cells, numeric parameters stay categories, which take an eighth of the memory.
_MAX_NUMERIC_CELLS = 20_000_000

Indices = NDArray[np.intp]


class TableBuilder:
    """Packs each run as it arrives, so that the parsed JSON of a large archive never piles up."""

    def __init__(self, case_index: CaseIndex) -> None:
        self.runs: list[Run] = []
        self._catalogue = case_index
        self._numbers: list[NDArray[np.float64]] = [np.empty((4, 0))]
        self._failed: list[int] = []
        self._counters: dict[str, dict[int, Any]] = {}
        self._references: dict[int, tuple[str, Any]] = {}
        self._same_as: dict[int, str] = {}
        self._rows = 0

    def add(self, run: Run) -> None:
        numbers = _floats([run.cases, run.values, run.q25, run.q75])
        for row in np.flatnonzero(~np.isfinite(numbers[1])).tolist():
            if not (isinstance(run.values[row], float) and math.isnan(run.values[row])):
                self._failed.append(self._rows + row)
        for row, counters in run.counters.items():
            for name, count in counters.items():
                self._counters.setdefault(name, {})[self._rows + row] = count
        self._references |= {self._rows + row: each for row, each in run.references.items()}
        self._same_as |= {self._rows + row: each for row, each in run.same_as.items()}
        run.references, run.same_as = {}, {}
        self._numbers.append(numbers)
        self._rows += len(run.cases)
        run.cases, run.values, run.q25, run.q75, run.counters = [], [], [], [], {}
        self.runs.append(run)

    def build(self, repo: Path | None = None) -> pd.DataFrame:
        cases = list(self._catalogue.numbers)
        revisions = place(self.runs, repo)
        lengths = [len(run.samples) for run in self.runs]
        by_order = np.repeat(np.array([each.order for each in revisions], np.int32), lengths)
        rows = np.argsort(by_order, kind="stable")
        run_of = np.repeat(np.arange(len(self.runs)), lengths)[rows]
        numbers = np.concatenate(self._numbers, axis=1)
        case_of = numbers[0, rows].astype(np.intp)
        units = [base_unit(case.unit) for case in cases]
        factors = np.array([factor for factor, _ in units])[case_of]
        value, q25, q75 = (numbers[i, rows] * factors for i in (1, 2, 3))
        del numbers
        failed = np.zeros(self._rows, bool)
        failed[self._failed] = True
        status = np.where(np.isfinite(value), np.int8(0), np.where(failed[rows], 1, 2))
        value[status != 0] = np.nan
        rising = {unit: higher_is_better(unit) for _, unit in set(units)}
        better = [
            rising[unit] if case.higher_is_better is None else case.higher_is_better
            for case, (_, unit) in zip(cases, units, strict=True)
        ]
        in_order = sorted(revisions, key=lambda revision: revision.order)

        def of_runs(field: str) -> pd.Categorical:
            return _category([getattr(run, field) for run in self.runs], run_of)

        def of_cases(field: str) -> pd.Categorical:
            return _category([getattr(case, field) for case in cases], case_of)

        def of_revisions(field: str) -> pd.Categorical:
            values = [getattr(revision, field) for revision in revisions]
            return _category(values, run_of, (getattr(revision, field) for revision in in_order))

        first: dict[str, Any] = {
            "benchmark": of_cases("benchmark"),
            "value": value,
            "unit": _category([unit for _, unit in units], case_of),
            "status": pd.Categorical.from_codes(status, dtype=_STATUSES),
            "commit": of_revisions("commit"),
            "date": _dates([revision.time for revision in revisions], run_of),
            "machine": _category([run.machine or "unknown" for run in self.runs], run_of),
            "environment": _category([run.environment or "" for run in self.runs], run_of),
        }
        last: dict[str, Any] = {
            "name": of_cases("name"),
            "q25": q25,
            "q75": q75,
            "samples": pd.Series(self._samples(rows, factors), dtype=object, copy=False),
            "higher_is_better": np.array(better, bool)[case_of],
            "version": of_cases("version"),
            "role": _category([str(case.role) for case in cases], case_of),
            "control": of_cases("control"),
            "order": by_order[rows],
            "revision": of_revisions("label"),
            "subject": of_revisions("subject"),
            "run_date": _dates([run.run_time for run in self.runs], run_of),
            "context": _category([json.dumps(run.context) for run in self.runs], run_of),
            "format": of_runs("format"),
            "file": of_runs("file"),
        }
        last |= self._reference_columns(rows)
        if self._same_as:
            last["same_as"] = _category(
                [*self._same_as.values(), None], self._among(self._same_as, rows)
            )
        taken = {*first, *last, "reference", "reference_ratio", "same_as"}
        params = _parameter_columns(cases, case_of, taken)
        for name, counts in self._counters.items():
            last[_free_name(name, "counter_", taken)] = self._counter_column(counts, rows)
        table = pd.DataFrame(first | params | last, copy=False)
        table.attrs["parameters"] = tuple(params)
        return table

    def _among(self, by_row: dict[int, Any], rows: Indices) -> Indices:
        """Each row's place among those that have an entry, or else the place after the last."""
        which = np.full(self._rows, len(by_row), np.intp)
        which[list(by_row)] = np.arange(len(by_row))
        return which[rows]

    def _reference_columns(self, rows: Indices) -> dict[str, Any]:
        if not self._references:
            return {}
        commits, ratios = zip(*self._references.values(), strict=True)
        which = self._among(self._references, rows)
        return {
            "reference": _category([*commits, None], which),
            "reference_ratio": _floats([[*ratios, None]])[0][which],
        }

    def _counter_column(self, counts: dict[int, Any], rows: Indices) -> Any:
        """Numbers, or text if any value is no number."""
        which = self._among(counts, rows)
        if any(isinstance(value, str) and math.isnan(_float(value)) for value in counts.values()):
            return _category([*map(str, counts.values()), None], which)
        return _floats([[*counts.values(), None]])[0][which]

    def _samples(self, rows: Indices, factors: NDArray[np.float64]) -> NDArray[np.object_]:
        stored = chain.from_iterable(run.samples for run in self.runs)
        samples: NDArray[np.object_] = np.fromiter(stored, object, self._rows)[rows]
        for row in np.flatnonzero(factors != 1).tolist():
            samples[row] = (clean_samples(samples[row]) * factors[row]).tolist() or None
        return samples


def as_table(source: pd.DataFrame | ComparisonData) -> pd.DataFrame:
    """The results table of a comparison; a table is returned as it is."""
    if isinstance(source, pd.DataFrame):
        return source
    case_index = CaseIndex()
    builder = TableBuilder(case_index)
    runs = runs_of(source, case_index)
    for run, side in zip(runs, (source.base, source.head)[-len(runs) :], strict=True):
        run.file = side.label
        builder.add(run)
    return builder.build()


def clean_samples(cell: object) -> NDArray[np.float64]:
    """The finite numbers in a cell of `samples`, which holds whatever the file did."""
    numbers = _floats([cell if isinstance(cell, list) else []])[0]
    finite: NDArray[np.float64] = numbers[np.isfinite(numbers)]
    return finite


def _floats(columns: list[list[Any]]) -> NDArray[np.float64]:
    """Lists of equal length as an array, with NaN for anything that is no number."""
    try:
        numbers = np.array(columns, dtype=float)
        if numbers.ndim == 2:
            return numbers
    except (TypeError, ValueError, OverflowError):
        pass
    return np.array([[_float(value) for value in column] for column in columns])


def _float(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _category(
    values: Sequence[Any], index: Indices, order: Iterable[Any] | None = None
) -> pd.Categorical:
    """`values[index]`, without making an object for each row."""
    distinct = dict.fromkeys(values if order is None else order)
    distinct.pop(None, None)
    categories = sorted(distinct) if order is None else list(distinct)
    codes = {None: -1, **{value: code for code, value in enumerate(categories)}}
    small = np.array([codes[value] for value in values], np.min_scalar_type(-len(codes) - 1))
    return pd.Categorical.from_codes(small[index], pd.Index(categories), validate=False)


def _dates(seconds: list[float | None], index: Indices) -> pd.DatetimeIndex:
    times = np.array([None if each is None else int(each) for each in seconds], "datetime64[s]")
    return pd.DatetimeIndex(times[index], tz="UTC")


def _parameter_columns(
    cases: list[StoredCase], case_of: Indices, taken: set[str]
) -> dict[str, Any]:
    settings: dict[str, dict[int, str]] = {}
    for number, case in enumerate(cases):
        for name, text in case.params:
            settings.setdefault(name, {})[number] = text
    roomy = len(settings) * len(case_of) <= _MAX_NUMERIC_CELLS
    columns = {}
    for name, texts in settings.items():
        typed = _typed(set(texts.values()))
        which = np.full(len(cases), len(texts))
        which[list(texts)] = np.arange(len(texts))
        values = [*(typed[text] for text in texts.values()), None]
        column: Any = _category(values, which).take(case_of)
        if roomy and not isinstance(values[0], str):
            dtype: Any = {bool: "boolean", int: "Int64", float: "Float64"}[type(values[0])]
            column = pd.array(values, dtype=dtype).take(which[case_of])
        columns[_free_name(name, "param_", taken)] = column
    return columns


def _typed(texts: set[str]) -> dict[str, Any]:
    """Numbers or booleans if all of a parameter's values are, and none is lost by it."""
    if texts <= {"True", "False"}:
        return {text: text == "True" for text in texts}
    if all(map(_NUMBER.fullmatch, texts)):
        kind = int if all(text.lstrip("-").isdigit() for text in texts) else float
        numbers = {text: kind(text) for text in texts}
        if len(set(numbers.values())) == len(texts):
            return numbers
    return {text: text for text in texts}


def _free_name(name: str, prefix: str, taken: set[str]) -> str:
    while name in taken:
        name = prefix + name
    taken.add(name)
    return name
