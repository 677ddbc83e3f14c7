"""Compares stored results: two files, or two commits or machines of one results table."""

import difflib
import math
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fused.errors import UsageError
from fused.perf.comparison import (
    DEFAULT_MIN_EFFECT,
    Comparison,
    Kind,
    Measurement,
    Row,
    Side,
    Verdict,
)
from fused.perf.comparison_rows import exact_row, pooled
from fused.perf.git import find_commit
from fused.perf.histories import circumstances, histories_of, lanes_of
from fused.perf.levels import Floats
from fused.perf.loading import load_quietly
from fused.perf.readers.run import Role
from fused.perf.render.escape import plain
from fused.perf.table import clean_samples
from fused.perf.unpaired import Pair, judge_pairs

_MEMORY = {"peak_bytes": "bytes", "allocations": "allocations", "held_bytes": "bytes"}

# A case's machine (blank where the sides need not share one) and its name.
Key = tuple[str, str]
Records = list[dict[Any, Any]]


@dataclass(frozen=True)
class _Selection:
    side: Side
    rows: pd.DataFrame  # with a `lane` column, the first half of each `Key`


def compare_stored(
    base: str,
    head: str | None,
    *,
    results: Path | None = None,
    pattern: str | None = None,
    min_effect: float = DEFAULT_MIN_EFFECT,
) -> Comparison:
    """Compare two files or, given a folder of `results`, two of its commits or machines."""
    if results is not None:
        table = load_quietly(results)
        folder = results if results.is_dir() else results.parent
        return compare(table, base, head, pattern=pattern, min_effect=min_effect, repo=folder)
    if head is None:
        raise UsageError(f"give a second file of results to compare {plain(base)} with")
    paths = Path(base), Path(head)
    labels = [path.name for path in paths] if paths[0].name != paths[1].name else [base, head]
    sides = []
    for path, label in zip(paths, labels, strict=True):
        rows = load_quietly(path)
        lanes = lanes_of(rows)
        rows = _latest(rows.assign(lane=lanes if len(lanes.categories) > 1 else ""))
        sides.append(_Selection(Side(label.removesuffix(".json"), _commit_of(rows)), rows))
    return _compare(sides[0], sides[1], {}, pattern, min_effect)


def compare(
    table: pd.DataFrame,
    base: str,
    head: str | None = None,
    *,
    pattern: str | None = None,
    min_effect: float = DEFAULT_MIN_EFFECT,
    repo: Path | None = None,
) -> Comparison:
    """Compare two commits, or two machines, of a results table.

    `head` defaults to the latest commit. Commits are compared on each machine that ran both, and
    machines at the latest commit that both ran. `repo` lets git resolve names such as `main`.
    """
    if table.empty:
        raise UsageError("there are no results to compare")
    table = table.assign(lane=lanes_of(table))
    is_machine = [
        bool((table["machine"] == name).any() or (table["lane"] == name).any())
        for name in (base, head)
    ]
    if any(is_machine):
        if not all(is_machine):
            known = ", ".join(map(plain, table["lane"].unique()))
            raise UsageError(f"compare a machine with another machine; these results have {known}")
        return _compare(*_two_machines(table, base, head or ""), {}, pattern, min_effect)
    latest = str(table["revision"].iloc[table["order"].argmax()])
    sides = [_one_commit(table, name, repo or Path()) for name in (base, head or latest)]
    shared = set(sides[0].rows["lane"]) & set(sides[1].rows["lane"])
    if not shared:
        raise UsageError(
            f"no machine has results for both {plain(base)} and {plain(head or latest)}; "
            "name two commits of one machine, or two machines"
        )
    first, second = (
        replace(each, rows=each.rows[each.rows["lane"].isin(shared)]) for each in sides
    )
    histories = {
        (history.machine, history.name): history.values[np.isfinite(history.values)]
        for history in histories_of(table)
    }
    return _compare(first, second, histories, pattern, min_effect)


def _one_commit(table: pd.DataFrame, name: str, repo: Path) -> _Selection:
    rows = table[table["revision"] == name]
    if rows.empty:
        stored = [str(commit) for commit in table["commit"].dropna().unique()]
        prefix = find_commit(repo, name) or name
        matches = [commit for commit in stored if len(prefix) >= 4 and commit.startswith(prefix)]
        if len(matches) > 1:
            raise UsageError(f"{plain(name)} begins {len(matches)} stored commits; give more of it")
        rows = table[table["commit"].isin(matches) | (table["file"] == name)]
    if rows.empty:
        known = [str(label) for label in (*table["lane"].unique(), *table["revision"].unique())]
        close = difflib.get_close_matches(name, known, 1)
        hint = f"did you mean {close[0]}?" if close else f"the latest are {', '.join(known[-3:])}"
        raise UsageError(plain(f"these results have no commit or machine {name!r}; {hint}"))
    rows = _latest(rows)
    return _Selection(Side(name[:8] if len(name) == 40 else name, _commit_of(rows)), rows)


def _two_machines(table: pd.DataFrame, base: str, head: str) -> tuple[_Selection, _Selection]:
    sides = [table[(table["machine"] == name) | (table["lane"] == name)] for name in (base, head)]
    if both := set(sides[0]["order"]) & set(sides[1]["order"]):
        sides = [rows[rows["order"] == max(both)] for rows in sides]
    selections = []
    for name, rows in zip((base, head), sides, strict=True):
        if len(lanes := rows["lane"].unique()) > 1:
            choices = ", ".join(repr(lane) for lane in lanes)
            raise UsageError(plain(f"{name} ran several environments; name one of {choices}"))
        rows = _latest(rows.assign(lane=""))
        selections.append(_Selection(Side(name, _commit_of(rows)), rows))
    return selections[0], selections[1]


def _latest(rows: pd.DataFrame) -> pd.DataFrame:
    newest = rows.groupby(["lane", "name"], observed=True)["order"].transform("max")
    return rows[rows["order"] == newest]


def _commit_of(rows: pd.DataFrame) -> str | None:
    commits = rows["commit"].dropna().unique()
    return str(commits[0]) if len(commits) == 1 else None


def _compare(
    base: _Selection,
    head: _Selection,
    histories: dict[Key, Floats],
    pattern: str | None,
    min_effect: float,
) -> Comparison:
    before, after = _by_case(base.rows), _by_case(head.rows)
    cases = {key: records[-1] for key, records in (before | after).items()}
    keys = _matching([key for key in cases if cases[key]["role"] == Role.MEASURED], pattern)
    several = len({lane for lane, _ in keys}) > 1
    rows: list[Row] = []
    pairs: dict[str, list[Pair]] = defaultdict(list)
    for key in keys:
        lane, name = key
        case = cases[key]
        params = {*base.rows.attrs.get("parameters", ()), *head.rows.attrs.get("parameters", ())}
        row = Row(
            f"{name} on {lane}" if several else name,
            Verdict.INCONCLUSIVE,
            _measure(before.get(key)),
            _measure(after.get(key)),
            unit=case["unit"],
            higher_is_better=case["higher_is_better"],
            params={p: str(case[p]) for p in case if p in params and pd.notna(case[p])},
        )
        if unmatched := _unmatched(row, before.get(key), after.get(key)):
            rows.append(unmatched)
        elif row.base and row.head:
            controls = [_measure(side.get((lane, case["control"]))) for side in (before, after)]
            levels = [math.log(each.value) for each in controls if each and each.value > 0]
            control_shift = levels[1] - levels[0] if len(levels) == 2 else None
            history = histories.get(key, np.empty(0))
            runs = min(len(before[key]), len(after[key]))
            pairs[lane].append(Pair(row, row.base, row.head, history, control_shift, runs))
            rows += _memory_rows(row.name, before[key][-1], case)
    for lane, each in pairs.items():
        rows += judge_pairs(each, _time_shifts(lane, before, after), min_effect)
    problems = dict.fromkeys(
        p for side in (base, head) for p in side.rows.attrs.get("problems", ())
    )
    notes = (*_differences(base.rows, head.rows), *(f"Left out {each}" for each in problems))
    return Comparison(Kind.STORED, base.side, head.side, tuple(rows), None, min_effect, notes=notes)


def _by_case(rows: pd.DataFrame) -> dict[Key, Records]:
    cases = defaultdict(list)
    for record in rows.to_dict("records"):
        cases[record["lane"], record["name"]].append(record)
    return dict(cases)


def _time_shifts(lane: str, before: dict[Key, Records], after: dict[Key, Records]) -> list[float]:
    """How every time on one machine moved, whichever cases were asked for."""
    timed = [
        (before[key][-1]["value"], records[-1]["value"])
        for key, records in after.items()
        if key[0] == lane and key in before and records[-1]["unit"] == "seconds"
    ]
    return [math.log(new) - math.log(old) for old, new in timed if old > 0 and new > 0]


def _matching(keys: list[Key], pattern: str | None) -> list[Key]:
    try:
        chosen = [key for key in keys if re.search(pattern or "", key[1])]
    except re.error as error:
        raise UsageError(f"{pattern!r} is not a regular expression: {error}") from None
    if pattern and keys and not chosen:
        raise UsageError(plain(f"no stored case matches {pattern!r}; one is named {keys[0][1]}"))
    return chosen


def _measure(records: Records | None) -> Measurement | None:
    good = [record for record in records or () if record["status"] == "ok"]
    if not good:
        return None
    samples = [clean_samples(record["samples"]).tolist() or [record["value"]] for record in good]
    measured = pooled(samples)
    value = float(np.median([record["value"] for record in good]))
    half = (good[-1]["q75"] - good[-1]["q25"]) / 2
    # A single sample is stored with equal quartiles, which is not a spread of zero.
    if measured.spread is None and half > 0 and value:
        return Measurement(value, half / abs(value))
    return replace(measured, value=value)


def _unmatched(row: Row, before: Records | None, after: Records | None) -> Row | None:
    """The finished row, unless the case has like values on both sides."""
    if after and not row.head and after[-1]["status"] == "failed":
        return replace(row, verdict=Verdict.FAILED, note="stored as failed")
    if not before or not after:
        return replace(row, verdict=Verdict.REMOVED if before else Verdict.ADDED)
    if not row.base and before[-1]["status"] == "failed":
        return replace(row, verdict=Verdict.SKIPPED, note="the base is stored as failed")
    if not row.base or not row.head:
        return replace(row, verdict=Verdict.SKIPPED)
    old, new = before[-1], after[-1]
    if old["unit"] != new["unit"]:
        return replace(row, base=None, note=f"the base is in {old['unit']}, a different unit")
    if pd.notna(old["version"]) and pd.notna(new["version"]) and old["version"] != new["version"]:
        return replace(row, note="the benchmark's own code changed, so the values are unlike")
    return None


def _memory_rows(name: str, before: dict[str, Any], after: dict[str, Any]) -> list[Row]:
    """`fused bench` counts memory exactly, beside each time."""
    return [
        exact_row(f"{name} {column.replace('_', ' ')}", before[column], after[column], unit)
        for column, unit in _MEMORY.items()
        if before["format"] == after["format"] == "fused"
        and abs(before.get(column, math.nan) - after.get(column, math.nan)) > 0
    ]


def _differences(base: pd.DataFrame, head: pd.DataFrame) -> list[str]:
    """Notes on what else differs between the sides, since it may be what moved."""
    found: dict[str, None] = {}
    for lane in sorted(set(base["lane"]) & set(head["lane"])):
        old, new = (circumstances(rows[rows["lane"] == lane], -1) for rows in (base, head))
        for key in old:
            if key in new and old[key] != new[key] and key != "benchmark version":
                found[f"{key} {old[key]} → {new[key]}"] = None
    return [f"The sides also differ in {'; '.join(found)}."] if found else []
