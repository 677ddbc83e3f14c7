"""What a set of histories says: changes grouped by commit, failures, and fresh suspects."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from fused.errors import UsageError
from fused.perf.comparison.model import DEFAULT_MIN_EFFECT
from fused.perf.regressions.attribution import Cause, Change, changes_in
from fused.perf.regressions.findings import AnalysisData, Failure, Suspect
from fused.perf.regressions.grouping import group
from fused.perf.regressions.histories import (
    History,
    HistoryKey,
    StoredCommit,
    commits_of,
    histories_of,
)
from fused.perf.regressions.levels import MIN_RUN
from fused.perf.regressions.overview import lay_out
from fused.perf.regressions.paired_results import PairedResult, with_paired
from fused.perf.regressions.steadying import steady
from fused.perf.results.readers.run import Role
from fused.perf.thresholds import Thresholds
from fused.text.tables.html import to_html

# A case that missed this many of its machine's latest commits is no longer being measured.
_RETIRED_AFTER = 10
# Likewise a machine that missed this many commits.
_MACHINE_RETIRED_AFTER = 100
# A history is too noisy if it could hide this many times the change that matters.
_FAR_ABOVE, _LEAST_EFFECT = 3, 0.01
_SUSPECT_LOOKBACK, _SUSPECT_LEAST = 60, 10


class Analysis(AnalysisData):
    """Display it, or take `to_frame()`."""

    def __repr__(self) -> str:
        return (
            f"<Analysis of {len(self.histories)} histories over {len(self.commits)} commits: "
            f"{len(self.regressions)} open regressions among {len(self.findings)} findings>"
        )

    def _repr_html_(self) -> str:
        return to_html(lay_out(self))


def analyse(
    table: pd.DataFrame,
    *,
    min_effect: float = DEFAULT_MIN_EFFECT,
    thresholds: Thresholds | None = None,
    paired: Sequence[PairedResult] = (),
) -> Analysis:
    """Find the steps in every history of a table, net of the runs' speed, and judge them.

    `thresholds` are a project's own, for single cases. `paired` has what paired runs have shown.

    >>> analyse(load("results/asv"), min_effect=0.05).to_frame()  # doctest: +SKIP
    """
    if not 0 <= min_effect < 1:
        raise UsageError(f"min_effect is a fraction such as 0.02 for 2%, not {min_effect}")
    histories = [each for each in histories_of(table) if each.role is not Role.VERSION]
    histories = steady(histories, table)
    by_name = {(history.name, history.machine): history for history in histories}
    recent: dict[str, set[int]] = defaultdict(set)
    for history in histories:
        recent[history.machine].update(history.orders[-_RETIRED_AFTER:].tolist())
    cutoff = {machine: sorted(orders)[-_RETIRED_AFTER:][0] for machine, orders in recent.items()}
    commits = commits_of(table)
    forgotten = min(list(commits)[-_MACHINE_RETIRED_AFTER:], default=0)

    proofs = _by_history(paired, histories)

    changes, failures, suspects, current, noisy = [], [], [], [], []
    for history in histories:
        if history.role is not Role.MEASURED:
            continue
        retired = (
            history.orders[-1] < cutoff[history.machine] or max(recent[history.machine]) < forgotten
        )
        own = thresholds.effect(history.name) if thresholds else None
        effect = min_effect if own is None else own
        found = changes_in(history, table, effect, bool(retired))
        found = with_paired(history, found, proofs.get(history.key, ()))
        changes += [each for each in found if not _is_waived(each, commits, thresholds)]
        if retired:
            continue
        current.append(history)
        if _FAR_ABOVE * max(effect, _LEAST_EFFECT) < history.smallest_change < math.inf:
            noisy.append(history)
        control = by_name.get((history.control or "", history.machine))
        if history.failed[-1]:
            failures.append(_failure(history))
        elif (
            (suspect := _suspect(history, effect))
            and not (control and _suspect(control, effect))
            and not (thresholds and thresholds.waives(history.name, None))
            and not any(change.order >= suspect.order for change in found)
        ):
            suspects.append(suspect)
    suspects.sort(key=lambda each: -abs(math.log(each.after / each.before)))
    noisy.sort(key=lambda history: -history.smallest_change)
    findings = group(_share_calendar(changes), histories)
    return Analysis(
        table, min_effect, commits, histories, findings, failures, suspects, current, noisy
    )


def _is_waived(
    change: Change, commits: Mapping[int, StoredCommit], thresholds: Thresholds | None
) -> bool:
    later = (commit.hash or "" for order, commit in commits.items() if order > change.order)
    return bool(thresholds and thresholds.waives(change.name, commits[change.order].hash, later))


def _by_history(
    paired: Sequence[PairedResult], histories: list[History]
) -> dict[HistoryKey, list[PairedResult]]:
    """Each result goes to the history of its case that was added to last."""
    latest = {each.name: each.key for each in sorted(histories, key=lambda each: each.orders[-1])}
    results = defaultdict(list)
    for result in paired:
        if result.row.name in latest:
            results[latest[result.row.name]].append(result)
    return results


def _failure(history: History) -> Failure:
    start = np.flatnonzero(~history.failed).max(initial=-1) + 1
    worked = bool(np.isfinite(history.values).any())
    return Failure(history.name, history.machine, int(history.orders[start]), worked)


def _suspect(history: History, min_effect: float) -> Suspect | None:
    start = history.steps[-1].index if history.steps else 0
    present = start + np.flatnonzero(history.judged[start:] > 0)
    if not len(present) or present[-1] != len(history.values) - 1:
        return None
    badness = np.log(history.judged[present]) * (-1 if history.higher_is_better else 1)
    for fresh in range(MIN_RUN - 1, 0, -1):
        usual = badness[:-fresh][-_SUSPECT_LOOKBACK:]
        if len(usual) < _SUSPECT_LEAST:
            continue
        # Past the worst by as much as the worst is past the typical.
        if badness[-fresh:].min() > usual.max() + max(min_effect, usual.max() - np.median(usual)):
            values = history.judged[present]
            before = float(np.median(values[:-fresh][-_SUSPECT_LOOKBACK:]))
            order = int(history.orders[present[-fresh]])
            return Suspect(
                history.name, history.machine, history.unit, order, before, float(values[-1])
            )
    return None


def _share_calendar(changes: list[Change]) -> list[Change]:
    """Only large steps can show that they follow the date. They speak for those beside them."""
    dated = defaultdict(list)
    for change in changes:
        if change.cause is Cause.CALENDAR:
            dated[change.machine, change.order].append(change)
    proven = [alike[0] for alike in dated.values() if len(alike) > 1]
    shared = []
    for change in changes:
        for other in proven if change.cause is Cause.COMMIT and not change.confirmed else ():
            if change.machine == other.machine and change.since < other.order <= change.until:
                change = replace(change, cause=other.cause, detail=other.detail)
        shared.append(change)
    return shared
