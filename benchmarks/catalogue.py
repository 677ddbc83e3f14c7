"""Finds the cases, and picks those that a pattern asks for."""

import difflib
import importlib
import math
import pkgutil
import re
from collections import defaultdict
from dataclasses import replace
from functools import cache

from fused.errors import UsageError

from . import cases as case_modules
from .case import Case

HEADLINE = "headline"
MAX_PATTERN_LENGTH = 500


@cache
def all_cases() -> tuple[Case, ...]:
    """Every case, in the same order on every machine. One that several groups list appears once."""
    found: dict[str, Case] = {}
    for name in sorted(module.name for module in pkgutil.iter_modules(case_modules.__path__)):
        for case in importlib.import_module(f"{case_modules.__name__}.{name}").CASES:
            first = found.setdefault(case.name, case)
            if first.prepare != case.prepare:
                raise ValueError(f"two different cases are named {case.name!r}; rename one")
            found[case.name] = replace(first, groups=first.groups | case.groups)
    series: dict[tuple[str, str, str], list[Case]] = defaultdict(list)
    for case in found.values():
        series[case.workload, case.mode, case.dtype].append(case)
    return tuple(
        case
        for sizes in series.values()
        for case in sorted(sizes, key=lambda case: math.prod(case.shape))
    )


def select(pattern: str = "") -> list[Case]:
    """The case of exactly that name, or else those that match every word; by default the headline.

    A word is a group, size, dtype or mode, or else a regular expression to find in the name.
    """
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise UsageError(f"the pattern is longer than {MAX_PATTERN_LENGTH} characters")
    words = pattern.split() or [HEADLINE]
    cases = all_cases()
    if exact := [case for case in cases if case.name == " ".join(words)]:
        return exact
    tags = {tag for case in cases for tag in _tags(case)}
    chosen = list(cases)
    for word in words:
        matching = [case for case in cases if _matches(case, word, is_tag=word in tags)]
        if not matching:
            raise UsageError(_no_match(word, tags | {case.workload for case in cases}))
        names = {case.name for case in matching}
        chosen = [case for case in chosen if case.name in names]
    if not chosen:
        raise UsageError(
            f"no case matches all the words of {pattern!r}; "
            "drop one, or see `fused bench all --list`"
        )
    return chosen


def tracked() -> list[Case]:
    """The cases that asv and pytest-benchmark follow from commit to commit."""
    return [case for case in all_cases() if case.groups & {HEADLINE, "history"}]


def _tags(case: Case) -> set[str]:
    return {"all", *case.groups, case.mode.value, *case.name.split()[1:]}


def _matches(case: Case, word: str, *, is_tag: bool) -> bool:
    if is_tag:  # Exactly, or float16 would select bfloat16 too.
        return word in _tags(case)
    try:
        return re.search(word, case.name) is not None
    except (re.error, OverflowError) as error:
        raise UsageError(
            f"{word!r} is not a regular expression ({error}); part of a name will do, like 'gelu'"
        ) from None


def _no_match(word: str, known: set[str]) -> str:
    close = difflib.get_close_matches(word.lower(), sorted(known), n=3, cutoff=0.5)
    hint = f"did you mean {' or '.join(close)}? " if close else ""
    return f"no case matches {word!r}; {hint}`fused bench all --list` names every case"
