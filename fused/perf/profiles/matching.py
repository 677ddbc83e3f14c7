"""Finds the functions that were moved or renamed between two revisions."""

from collections import Counter
from collections.abc import Mapping

from fused.perf.profiles.samples import Function, Samples

# Every pair is tried, so only this many of each side's leftovers are.
_MOST_CANDIDATES = 300
_ENOUGH = 2
_LEAST_WORDS = 3


def new_names(base: Samples, head: Samples) -> dict[str, str]:
    """For functions that ran on one side only: what the base's are called in the head.

    It takes two of three signs: the same name, much the same code, and the same calls to it.
    """
    gone = [name for name in base.functions if name not in head.functions][:_MOST_CANDIDATES]
    come = [name for name in head.functions if name not in base.functions][:_MOST_CANDIDATES]
    callers = base.callers(), head.callers()
    looks = {
        (old, new): score
        for old in gone
        for new in come
        if (score := _resemblance(base.functions[old], head.functions[new]))
    }
    found: dict[str, str] = {}
    while True:  # A match can show that its callees have the same caller after all.
        scores = {
            (old, new): score + _is_called_alike(callers[0].get(old), callers[1].get(new), found)
            for (old, new), score in looks.items()
            if old not in found and new not in found.values()
        }
        known = len(found)
        for (old, new), score in sorted(scores.items(), key=lambda item: -item[1]):
            if score >= _ENOUGH and old not in found and new not in found.values():
                found[old] = new
        if len(found) == known:
            return found


def _resemblance(old: Function, new: Function) -> float:
    """A point for the name and one for the code, and a little more the closer that is."""
    before, after = set(old.words), set(new.words)
    shared = len(before & after) / max(len(before | after), 1)
    same_name = old.qualified.rpartition(".")[2] == new.qualified.rpartition(".")[2]
    same_code = shared >= 0.5 or (before <= after and len(before) >= _LEAST_WORDS)
    return same_name + same_code + shared / 2 if same_name or same_code else 0


def _is_called_alike(
    old: Counter[str] | None, new: Counter[str] | None, names: Mapping[str, str]
) -> bool:
    return bool(old) and {names.get(name, name): n for name, n in (old or {}).items()} == new
