"""A night for the terminal, as a page, as Markdown and as JSON."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fused.files import check_replaceable, write_text
from fused.measure.bisection.culprit import Culprit, having
from fused.measure.bisection.render import culprit_data, effects, markdown_item, text_item
from fused.measure.nightly.night import Night
from fused.perf.comparison.comparison import Comparison
from fused.perf.comparison.model import Verdict
from fused.text.escape import escape_markdown, plain, plain_lines
from fused.text.units import count

FORMAT, _VERSION = "fused-nightly", 1
_FILES = ("index.html", "summary.md", "nightly.json")


@dataclass(frozen=True)
class Item:
    title: str
    details: list[str]
    culprit: Culprit | None = None  # the page shows it in full
    reason: str = ""  # for which it was accepted


@dataclass(frozen=True)
class Section:
    title: str
    tone: str
    items: list[Item]
    help: str = ""


def headline(night: Night) -> str:
    unsettled = [f"{count(len(night.unsettled), 'case')} unsettled"] if night.unsettled else []
    known = [f"{len(night.known)} known"] if night.known else []
    if night.new:
        return "; ".join([f"{count(len(night.new), 'new regression')}, confirmed", *unsettled])
    if night.problems:
        return "; ".join(["Incomplete", *unsettled])
    if night.baseline is None:
        return "No baseline yet"
    compared = {row.name for survey in night.surveys for row in survey.rows}
    has_verdict = not unsettled or compared > set(night.unsettled)
    return "; ".join(["No new regression" if has_verdict else "No verdict", *known, *unsettled])


def scope(night: Night) -> str:
    since = night.baseline and night.baseline != night.tip and f"{night.baseline.label}.."
    return (
        f"{night.project} {since or ''}{night.tip.label}, {night.date[:10]}: "
        f"{count(night.measured, 'commit')} measured, {count(night.comparisons, 'paired run')}, "
        f"{night.seconds:.0f} s"
    )


def sections(night: Night) -> list[Section]:
    accept = 'To live with one: `fused nightly --accept COMMIT --reason "why"`'
    accepted = [Item(each.title, [why], each, why) for each, why in night.accepted]
    dismissed = [Item(f"{c.base.label}..{c.head.label}", effects(c)) for c in night.dismissed]
    broken = [Item(str(each.commit), [each.summary]) for each in night.broken]
    every = [
        Section("New regressions", "worse", _items(night.new), accept),
        Section("Known regressions", "known", _items(night.known), "" if night.new else accept),
        Section("Unsettled", "known", _unsettled(night)),
        Section("Fixed", "better", _items(night.fixed)),
        Section("Improvements", "better", _items(night.improvements)),
        Section("Commits that failed", "known", broken),
        Section("Accepted", "", accepted),
        Section("Steps in the history that a paired run did not confirm", "", dismissed),
    ]
    return [section for section in every if section.items]


def to_text(night: Night) -> str:
    lines = [plain(scope(night))]
    # The verdict comes last, where a terminal or a CI log leaves it in view.
    for section in reversed(sections(night)):
        lines += ["", f"{section.title}:"]
        lines += [f"  {line}" for i in section.items for line in text_item(i.title, i.details)]
    lines += ["", *map(plain, night.notes), *map(plain_lines, night.problems), headline(night)]
    return "\n".join(lines) + "\n"


def to_markdown(night: Night) -> str:
    blocks = [f"<!-- {FORMAT} -->\n## {headline(night)}", escape_markdown(scope(night))]
    blocks += [
        f"**{escape_markdown(problem.splitlines()[0]).strip()}**" for problem in night.problems
    ]
    for section in sections(night):
        items = [line for i in section.items for line in markdown_item(i.title, i.details)]
        blocks += [f"### {section.title}", "\n".join(items), section.help]
    blocks += map(escape_markdown, night.notes)
    return "\n\n".join(filter(None, blocks)) + "\n"


def to_json(night: Night) -> str:
    def comparisons(each: Iterable[Comparison]) -> list[object]:
        return [json.loads(comparison.to_json()) for comparison in each]

    data = {
        "format": FORMAT,
        "version": _VERSION,
        "exit_status": night.exit_status,
        "summary": headline(night),
        "project": night.project,
        "date": night.date,
        "commit": night.tip.hash,
        "baseline": night.baseline and night.baseline.hash,
        "measured": night.measured,
        "comparisons": night.comparisons,
        "seconds": night.seconds,
        "problems": night.problems,
        "notes": night.notes,
        "new": [*map(culprit_data, night.new)],
        "known": [*map(culprit_data, night.known)],
        "fixed": [*map(culprit_data, night.fixed)],
        "accepted": [culprit_data(each) | {"reason": why} for each, why in night.accepted],
        "improvements": [*map(culprit_data, night.improvements)],
        "broken": [
            {"commit": each.commit.hash, "subject": each.commit.subject, "failures": each.failures}
            for each in night.broken
        ],
        "dismissed": comparisons(night.dismissed),
        "surveys": comparisons(night.surveys),
    }
    return json.dumps(data, indent=1) + "\n"


def check_output(folder: Path) -> None:
    check_replaceable(folder, FORMAT, _FILES)


def write_night(night: Night, folder: Path, page: str) -> None:
    texts = (page, to_markdown(night), to_json(night))
    for name, text in zip(_FILES, texts, strict=True):
        write_text(folder / name, text)


def _unsettled(night: Night) -> list[Item]:
    unclear = (having(survey, Verdict.INCONCLUSIVE) for survey in night.surveys)
    return [Item(f"{c.base.label}..{c.head.label}", effects(c)) for c in unclear if c.rows]


def _items(culprits: Iterable[Culprit]) -> list[Item]:
    return [Item(each.title, effects(each.comparison), each) for each in culprits]
