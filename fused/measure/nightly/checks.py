"""The paired runs of one night. Each finding is saved as soon as it is made."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from fused.measure.bisection.comparer import Comparer, commits_of
from fused.measure.bisection.culprit import (
    CHANGED,
    Culprit,
    Unsplit,
    having,
    is_measured,
    only,
    without_samples,
)
from fused.measure.bisection.search import Search
from fused.measure.nightly.history_steps import HistoryStep
from fused.measure.nightly.state import NightlyState, Regression
from fused.measure.nightly.timeline import Timeline, overlap
from fused.perf.comparison.comparison import Comparison
from fused.perf.comparison.costs import IMPORT_NAME, split_name
from fused.perf.comparison.model import Verdict
from fused.perf.regressions.record import Dismissal

_IDLE_CASES = 5


class NightlyChecks:
    """Any step may raise `OutOfTimeError`. What it did not finish is taken up the next night."""

    def __init__(
        self,
        timeline: Timeline,
        state: NightlyState,
        save: Callable[[], object],
        comparer: Comparer,
        head: int,
        cases: Collection[str],
        steps: Sequence[HistoryStep],
        note: Callable[[str], object],
    ) -> None:
        """`head` is the newest position that works, and `cases` are those that work there."""
        self._timeline, self._state, self._save, self._comparer = timeline, state, save, comparer
        self._head, self._cases, self._steps = head, list(cases), steps
        self._note = note
        self.surveys: list[Comparison] = []
        self.improvements: list[Culprit] = []
        self.dismissed: list[Comparison] = []
        self._faster: list[Comparison] = []  # yet to be followed
        hints: dict[str, set[str]] = defaultdict(set)
        for step in steps:
            for case in step.cases:
                hints[case] |= {self._hash(step.span[0] - 1), self._hash(step.span[-1])}
        self._search = Search(timeline.repo, comparer, hints)

    def resume(self) -> None:
        """Searches that ran out of time. A range alerts again only once it has become a commit."""
        for old in self._open():
            if old.culprit.unsplit is Unsplit.OUT_OF_TIME:
                self._comparer.deadline.check()
                found = self._search.explain(old.culprit.comparison)
                self._state.swap(old)
                self._enter([each for each in found if not each.unsplit])
                self._enter([each for each in found if each.unsplit], alerted=old.alerted)
                still = {case for each in found if each.is_worse for case in each.cases}
                if old.alerted and (gone := sorted(set(old.remaining) - still)):
                    self._note(_withdrawal(old.culprit, gone))

    def compare_with(self, baseline: int) -> None:
        """Every case, since a history shows neither a small step nor one in its last points."""
        if baseline < self._head:
            self._survey(baseline, self._cases)
        self._state.checked = self._hash(self._head)
        self._save()

    def confirm_history_steps(self) -> None:
        for step in self._steps:
            cases = [case for case in step.cases if self._is_fresh(case, step)]
            if not cases:
                continue
            good, bad = self._hash(step.span[0] - 1), self._hash(step.span[-1])
            paired = self._comparer.settle(good, bad, cases)
            if (cleared := having(paired, Verdict.UNCHANGED, Verdict.FASTER)).rows:
                self.dismissed.append(cleared)
                names = tuple(row.name for row in cleared.rows)
                self._state.dismissed += (Dismissal(names, good, bad),)
            self._state.examined |= dict.fromkeys(cases, bad)
            self._enter(self._search.explain(having(paired, Verdict.SLOWER)))

    def follow_speed_ups(self) -> None:
        """One can hide a slowdown. It stays in sight of its anchor, so it can wait for a night."""
        while self._faster:
            self._enter(self._search.explain(self._faster.pop(0)))

    def check_drift(self, baseline: int) -> None:
        """Against each case's anchor, which stays put until a change in that case is reported."""
        groups = defaultdict(list)
        for case in (*self._cases, *self._costs_with_anchors()):
            groups[self._anchor(case)].append(case)
        due = {anchor: cases for anchor, cases in groups.items() if anchor < self._head}
        if self.surveys:
            due.pop(baseline, None)
        if not due and not self.surveys:
            # A few cases of a commit against itself still show that measuring works.
            due = {self._head: self._cases[:: math.ceil(len(self._cases) / _IDLE_CASES)]}
        for anchor, cases in due.items():
            self._survey(anchor, cases)

    def look_for_fixes(
        self, wanted: Callable[[Culprit], object], existing: Collection[str]
    ) -> None:
        """A case is fixed once it is no worse than it was before the culprit, or is gone."""
        head = self._hash(self._head)
        for old in self._open():
            span = self._timeline.span(old.culprit)
            if old.checked == head or span[-1] > self._head or not wanted(old.culprit):
                continue
            cured = {case for case in old.remaining if not _is_among(case, existing)}
            cases = [case for case in old.remaining if _is_among(case, self._cases)]
            # Another slowdown may have followed the fix, so each is also tried just before those.
            last = max(self._timeline.positions.get(old.checked, 0), span[-1])
            ends = {
                self._timeline.span(other.culprit).start - 1
                for other in self._state.regressions
                if set(other.culprit.cases) & set(cases)
            }
            for end in (*sorted(end for end in ends if last < end < self._head), self._head):
                cured |= self._well_at(end, old.culprit, [c for c in cases if c not in cured])
            remaining = tuple(case for case in old.remaining if case not in cured)
            # A run that left some of its cases out has not checked it.
            checked = head if set(remaining) <= set(cases) else old.checked
            fixed = old.fixed | dict.fromkeys(cured, head)
            self._state.swap(old, replace(old, remaining=remaining, checked=checked, fixed=fixed))
            self._save()

    def _well_at(self, position: int, culprit: Culprit, cases: Sequence[str]) -> set[str]:
        if not cases:
            return set()
        before = self._hash(self._timeline.span(culprit)[0] - 1)
        now = self._comparer.settle(before, self._hash(position), cases)
        well = {row.name for row in now.having(Verdict.UNCHANGED, Verdict.FASTER)}
        if well and _set_up(now) != _set_up(culprit.comparison):
            # A machine that never had the regression cannot say that it has gone.
            then = self._comparer.settle(*commits_of(culprit.comparison), sorted(well))
            return {row.name for row in then.having(Verdict.SLOWER)}
        return well

    def settle_the_rest(self) -> None:
        """With time to spare, even the cases that looked flat get a longer run."""
        for index, survey in enumerate(self.surveys):
            if unclear := [row.name for row in survey.having(Verdict.INCONCLUSIVE)]:
                ends = commits_of(survey)
                again = self._comparer.compare(*ends, unclear, longer=True, other_costs=True)
                again = self._unreported(again)
                settled = having(again, Verdict.UNCHANGED, Verdict.SLOWER, Verdict.FASTER)
                rows = {row.name: row for row in (*survey.rows, *settled.rows)}
                self.surveys[index] = replace(survey, rows=tuple(rows.values()))
                for verdict in CHANGED:
                    self._enter(self._search.explain(having(settled, verdict)))

    def profile_culprits(self, wanted: Callable[[Culprit], object]) -> None:
        """A profile is saved with its regression. One that finds no time is made another night."""
        for old in sorted(self._open(), key=lambda each: each.alerted):
            if wanted(old.culprit):
                self._state.swap(old, replace(old, culprit=self._comparer.profiled(old.culprit)))
                self._save()
        self.improvements[:] = map(self._comparer.profiled, self.improvements)

    def _survey(self, base: int, cases: Sequence[str]) -> None:
        survey = self._comparer.survey(self._hash(base), self._hash(self._head), cases)
        survey = self._unreported(survey)
        self.surveys.append(survey)
        self._enter(self._search.explain(having(survey, Verdict.SLOWER)))
        unclear = having(survey, Verdict.INCONCLUSIVE)
        second = self._unreported(self._comparer.clarify(unclear, other_costs=True))
        rows = {row.name: row for row in (*survey.rows, *second.rows)}
        survey = self.surveys[-1] = replace(survey, rows=tuple(rows.values()))
        self._enter(self._search.explain(having(second, Verdict.SLOWER)))
        self._faster.append(having(survey, Verdict.FASTER))
        # An anchor that cannot run a case is of no use to it.
        usable = {
            r.name for r in survey.rows if is_measured(r) or r.verdict is Verdict.INCONCLUSIVE
        }
        stuck = [case for case in cases if case not in usable and self._anchor(case) == base]
        self._move_anchors(stuck, self._head)
        self._save()

    def _unreported(self, survey: Comparison) -> Comparison:
        """Another cost comes along with its case, but has its own anchor once it has changed."""
        base = self._timeline.positions[commits_of(survey)[0]]
        moved = {name for name in self._costs_with_anchors() if self._anchor(name) > base}
        return only(survey, {row.name for row in survey.rows} - moved)

    def _costs_with_anchors(self) -> list[str]:
        return [n for n in self._state.anchors if split_name(n)[1] and _is_among(n, self._cases)]

    def _enter(self, culprits: Sequence[Culprit], alerted: bool = False) -> None:
        for culprit in culprits:
            culprit = replace(culprit, comparison=without_samples(culprit.comparison))
            if not (span := self._timeline.span(culprit)):
                continue
            if culprit.is_worse:
                self._enter_regression(culprit, alerted)
            elif culprit.unsplit is not Unsplit.OUT_OF_TIME:
                self.improvements.append(culprit)
                self._keep_improvement(culprit)
            self._move_anchors(culprit.cases, span[-1])
        self._save()

    def _keep_improvement(self, culprit: Culprit) -> None:
        span, cases = self._timeline.span(culprit), set(culprit.cases)
        for old in self._state.improvements:
            cases -= set(old.cases if overlap(self._timeline.span(old), span) else ())
        if cases:
            self._state.improvements += (
                replace(culprit, comparison=only(culprit.comparison, cases)),
            )

    def _enter_regression(self, culprit: Culprit, alerted: bool) -> None:
        """It may have been found before: on another case, as part of a range, or before a kill."""
        span, cases = self._timeline.span(culprit), set(culprit.cases)
        same = None
        for old in self._state.regressions:
            if (old.culprit.good, old.culprit.bad) == (culprit.good, culprit.bad):
                same = old
            elif old.culprit.unsplit and overlap(self._timeline.span(old.culprit), span):
                if culprit.unsplit:
                    cases -= set(old.culprit.cases)
                else:
                    self._narrow(old, cases)
            elif culprit.unsplit and overlap(self._timeline.span(old.culprit), span):
                cases -= set(old.remaining)
        cases -= set(same.culprit.cases if same else ())
        if not cases:
            return
        added = only(culprit.comparison, cases)
        entry = same or Regression(
            replace(culprit, comparison=only(added, ())), (), self._hash(self._head), alerted
        )
        merged = replace(entry.culprit.comparison, rows=entry.culprit.comparison.rows + added.rows)
        remaining = (*entry.remaining, *(row.name for row in added.rows))
        culprit = replace(entry.culprit, comparison=merged)
        self._state.swap(same, replace(entry, culprit=culprit, remaining=remaining))

    def _narrow(self, old: Regression, named: Collection[str]) -> None:
        """Take the cases whose commit is now known out of a range."""
        rest = only(old.culprit.comparison, set(old.culprit.cases) - set(named))
        remaining = tuple(case for case in old.remaining if case not in named)
        left = replace(old, culprit=replace(old.culprit, comparison=rest), remaining=remaining)
        self._state.swap(old, *([left] if rest.rows else []))

    def _is_fresh(self, case: str, step: HistoryStep) -> bool:
        examined = self._timeline.place(self._state.examined.get(case, self._state.origin)) or 0
        return (
            step.is_open
            and case in self._cases
            and step.span[-1] > examined
            and not any(
                case in old.culprit.cases and overlap(self._timeline.span(old.culprit), step.span)
                for old in self._state.regressions
            )
        )

    def _open(self) -> list[Regression]:
        regressions = self._state.regressions
        return [old for old in regressions if old.remaining and self._timeline.span(old.culprit)]

    def _anchor(self, case: str) -> int:
        position = self._timeline.place(self._state.anchors.get(case, self._state.origin))
        earliest = self._timeline.place(self._state.judged_since or self._state.origin) or 0
        return self._head if position is None else max(position, earliest)

    def _move_anchors(self, cases: Collection[str], position: int) -> None:
        for case in cases:
            self._state.anchors[case] = self._hash(max(self._anchor(case), position))

    def _hash(self, position: int) -> str:
        return self._timeline.commits[position].hash


def _is_among(name: str, cases: Collection[str]) -> bool:
    """Another cost goes with its case, and the import with any."""
    return name in cases or name == IMPORT_NAME or split_name(name)[0] in cases


def _withdrawal(culprit: Culprit, cases: Sequence[str]) -> str:
    commits = f"{culprit.good.label}..{culprit.bad.label}"
    return (
        f"The regression reported in {commits} is withdrawn, "
        f"since a longer search did not confirm it: {', '.join(cases)}."
    )


def _set_up(comparison: Comparison) -> object:
    machine = comparison.machine
    return machine and (machine.cpu, machine.cores, machine.threads)
