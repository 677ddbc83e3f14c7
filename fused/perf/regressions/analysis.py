"""What a set of histories says: changes grouped by commit, failures, and fresh suspects."""

import math
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pandas as pd

from fused.errors import UsageError
from fused.perf.comparison.model import DEFAULT_MIN_EFFECT
from fused.perf.regressions.attribution import Cause, Change, Confidence, changes_in
from fused.perf.regressions.findings import AnalysisData, Failure, Finding, Suspect
from fused.perf.regressions.histories import History, commits_of, histories_of
from fused.perf.regressions.levels import MIN_RUN
from fused.perf.regressions.overview import lay_out
from fused.perf.results.readers.run import Role
from fused.text.tables.html import to_html

# A case that missed this many of its machine's latest commits is no longer being measured.
_RETIRED_AFTER = 10
# Likewise a machine that missed this many commits.
_MACHINE_RETIRED_AFTER = 100
# When this share of a machine's cases move at once, the machine is as likely a cause as the commit.
_WIDESPREAD_SHARE, _WIDESPREAD_CASES = 0.5, 8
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


def analyse(table: pd.DataFrame, *, min_effect: float = DEFAULT_MIN_EFFECT) -> Analysis:
    """Find the steps in every history of a results table, and judge them.

    >>> analyse(load("results/asv"), min_effect=0.05).to_frame()  # doctest: +SKIP
    """
    if not 0 <= min_effect < 1:
        raise UsageError(f"min_effect is a fraction such as 0.02 for 2%, not {min_effect}")
    histories = [each for each in histories_of(table) if each.role is not Role.VERSION]
    by_name = {(history.name, history.machine): history for history in histories}
    recent: dict[str, set[int]] = defaultdict(set)
    for history in histories:
        recent[history.machine].update(history.orders[-_RETIRED_AFTER:].tolist())
    cutoff = {machine: sorted(orders)[-_RETIRED_AFTER:][0] for machine, orders in recent.items()}
    commits = commits_of(table)
    forgotten = min(list(commits)[-_MACHINE_RETIRED_AFTER:], default=0)

    changes, failures, suspects = [], [], []
    for history in histories:
        if history.role is not Role.MEASURED:
            continue
        retired = (
            history.orders[-1] < cutoff[history.machine] or max(recent[history.machine]) < forgotten
        )
        control = by_name.get((history.control or "", history.machine))
        changes += changes_in(history, control, table, min_effect, bool(retired))
        if retired:
            continue
        if history.failed[-1]:
            failures.append(_failure(history))
        elif (suspect := _suspect(history, min_effect)) and not (
            control and _suspect(control, min_effect)
        ):
            suspects.append(suspect)
    suspects.sort(key=lambda each: -abs(math.log(each.after / each.before)))
    findings = _group(_share_calendar(changes), histories)
    return Analysis(table, min_effect, commits, histories, findings, failures, suspects)


def _failure(history: History) -> Failure:
    start = np.flatnonzero(~history.failed).max(initial=-1) + 1
    worked = bool(np.isfinite(history.values).any())
    return Failure(history.name, history.machine, int(history.orders[start]), worked)


def _suspect(history: History, min_effect: float) -> Suspect | None:
    start = history.steps[-1].index if history.steps else 0
    present = start + np.flatnonzero(history.values[start:] > 0)
    if not len(present) or present[-1] != len(history.values) - 1:
        return None
    badness = np.log(history.values[present]) * (-1 if history.higher_is_better else 1)
    for fresh in range(MIN_RUN - 1, 0, -1):
        usual = badness[:-fresh][-_SUSPECT_LOOKBACK:]
        if len(usual) < _SUSPECT_LEAST:
            continue
        # Past the worst by as much as the worst is past the typical.
        if badness[-fresh:].min() > usual.max() + max(min_effect, usual.max() - np.median(usual)):
            values = history.values[present]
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
    proven = [group[0] for group in dated.values() if len(group) > 1]
    shared = []
    for change in changes:
        for other in proven if change.cause is Cause.COMMIT else ():
            if change.machine == other.machine and change.since < other.order <= change.until:
                change = replace(change, cause=other.cause, detail=other.detail)
        shared.append(change)
    return shared


def _group(changes: list[Change], histories: list[History]) -> list[Finding]:
    alike: dict[object, list[Change]] = defaultdict(list)
    for change in changes:
        alike[change.worse, change.cause, change.state].append(change)
    findings = []
    for group in alike.values():
        at, since, until = np.array([(c.order, c.since, c.until) for c in group]).T
        left = np.ones(len(group), bool)
        while left.any():
            # Each change votes for its own commit, the more strongly the narrower its range.
            order = int(np.bincount(at[left], 1 / (until - since)[left]).argmax())
            joined = left & (since < order) & (order <= until)
            left &= ~joined
            members = sorted((group[i] for i in np.flatnonzero(joined)), key=lambda c: -c.size)
            note = _widespread(members, order, histories)
            span = int(since[joined].max()), int(until[joined].min())
            findings.append(Finding(order, *span, tuple(members), note))
    return sorted(findings, key=_priority)


def _priority(finding: Finding) -> tuple[int, float]:
    surest = [change.size for change in finding.changes if change.confidence is finding.confidence]
    return list(Confidence).index(finding.confidence), -max(surest)


def _widespread(changes: list[Change], order: int, histories: list[History]) -> str:
    machines = Counter(change.machine for change in changes)
    if len(changes) < _WIDESPREAD_CASES or len(machines) > 1:
        return ""
    running = [
        history
        for history in histories
        if history.machine in machines and history.orders[0] < order <= history.orders[-1]
    ]
    if any(history.control for history in running):
        return ""
    if changes[0].cause is not Cause.COMMIT or len(changes) < _WIDESPREAD_SHARE * len(running):
        return ""
    return (
        f"{len(changes)} of this machine's {len(running)} cases moved together and it has no "
        "controls, so an unrecorded change of machine is possible"
    )
