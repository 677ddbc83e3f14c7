"""What assets/compare.js needs to compare any two commits as `fused compare --results` does.

There are too many pairs to judge here, so that script repeats the last steps of `unpaired/`.
A browser test holds the two to the same Markdown.
"""

from typing import Any

import numpy as np
import pandas as pd

from fused.perf.comparison.render.layout import SEPARATE_RUNS, method_note
from fused.perf.regressions.analysis import Analysis
from fused.perf.regressions.histories import History, circumstances, lanes_of
from fused.perf.report.chart_data import packed
from fused.perf.results.readers.run import Role
from fused.perf.unpaired import rows as stored
from fused.perf.unpaired import verdicts
from fused.text.escape import plain


def with_pickers(data: dict[str, Any], analysis: Analysis) -> dict[str, Any]:
    """Adds to the `chart_data` of all the histories."""
    table = analysis.table.assign(lane=lanes_of(analysis.table))
    facts = _RowFacts(table)
    histories = [
        drawn | facts.of(history)
        for drawn, history in zip(data["histories"], analysis.histories, strict=True)
    ]
    rules = {
        "minEffect": analysis.min_effect,
        "z": [verdicts.critical_z(cases) for cases in range(len(histories) + 1)],
        "assumedSpread": verdicts.ASSUMED_SPREAD,
        "mostScatter": verdicts.MOST_SCATTER,
        "mostShared": verdicts.MOST_SHARED,
        "enoughCases": verdicts.ENOUGH_CASES,
        "oneSample": verdicts.ONE_SAMPLE,
        "tooClose": verdicts.TOO_CLOSE,
        "method": method_note(analysis.min_effect),
        "separateRuns": SEPARATE_RUNS,
        "loading": [plain(note) for note in stored.loading_notes(table)],
    }
    return data | {"histories": histories, "rules": rules, **_circumstances(table)}


class _RowFacts:
    """For each row that stands for a case at a commit, what a comparison would make of it."""

    def __init__(self, table: pd.DataFrame) -> None:
        self._table = table
        columns = {key: table[key].to_numpy() for key in ("value", "q25", "q75", "samples")}
        self._values = columns["value"]
        with np.errstate(all="ignore"):
            half = (columns["q75"] - columns["q25"]) / 2
            usable = (half > 0) & (self._values != 0)
            self._spreads = np.where(usable, half / np.abs(self._values), np.nan)
        self._repeated = np.zeros(len(table), bool)
        self._runs = np.ones(len(table), int)
        self._versions = pd.factorize(table["version"])[0]
        self._is_own = (table["format"] == "fused").to_numpy()

        keys = ["lane", "name", "order"]
        is_rerun = table.duplicated(keys, keep=False).to_numpy()
        places = np.flatnonzero(is_rerun)
        reruns = table.iloc[places].groupby(keys, observed=True).indices.values()
        groups = [places[each].tolist() for each in reruns]
        groups += [[row] for row in np.flatnonzero(pd.notna(columns["samples"]) & ~is_rerun)]
        columns["status"] = table["status"].to_numpy()
        for rows in groups:
            last, self._runs[rows[-1]] = rows[-1], len(rows)
            records = [{key: column[row] for key, column in columns.items()} for row in rows]
            if measured := stored.measurement_of(records):
                self._spreads[last] = np.nan if measured.spread is None else measured.spread
                self._repeated[last] = verdicts.samples_repeat(measured)

    def of(self, history: History) -> dict[str, Any]:
        rows, finite = history.rows, history.values[np.isfinite(history.values)]
        is_count = history.unit != "seconds"
        versions = self._versions[rows]
        return {
            "isMeasured": history.role is Role.MEASURED,
            "higherIsBetter": history.higher_is_better,
            "position": int(rows[0]),
            "spreads": packed(_rounding_alike(self._spreads[rows]), "<f4"),
            "between": verdicts.spread_in(finite),
            "isExact": is_count and verdicts.history_repeats(finite),
            "repeated": np.flatnonzero(self._repeated[rows] & is_count).tolist(),
            "versions": versions.tolist() if len(set(versions[versions >= 0])) > 1 else None,
            # How often it was run, and the last run's value.
            "reruns": {
                int(i): [int(self._runs[rows[i]]), float(np.nan_to_num(self._values[rows[i]]))]
                for i in np.flatnonzero(self._runs[rows] > 1)
            },
            "memory": [
                [column.replace("_", " "), unit, packed(self._counts(column, rows), "<f8")]
                for column, unit in stored.MEMORY.items()
                if column in self._table and self._is_own[rows].any()
            ],
        }

    def _counts(self, column: str, rows: np.ndarray) -> np.ndarray:
        counts = pd.to_numeric(self._table[column].iloc[rows], errors="coerce").to_numpy(float)
        return np.where(self._is_own[rows], counts, np.nan)


def _rounding_alike(spreads: np.ndarray) -> np.ndarray:
    """Keeps each clear of a half per cent, which single precision could put it across."""
    percent = np.round(100 * spreads)
    return np.asarray(np.clip(spreads, (percent - 0.4999) / 100, (percent + 0.4999) / 100))


def _circumstances(table: pd.DataFrame) -> dict[str, Any]:
    """For each machine and commit, an index into a list of the distinct ones."""
    distinct: dict[tuple[tuple[str, str], ...], int] = {}
    runs: dict[str, dict[int, int]] = {}
    for row in np.flatnonzero(~table.duplicated(["lane", "order"], keep="last")).tolist():
        about = circumstances(table, row)
        about.pop("benchmark version", None)
        key = tuple((plain(name), plain(str(value))) for name, value in about.items())
        on_machine = runs.setdefault(plain(str(table["lane"].iat[row])), {})
        on_machine[int(table["order"].to_numpy()[row])] = distinct.setdefault(key, len(distinct))
    return {"runs": runs, "circumstances": list(distinct)}
