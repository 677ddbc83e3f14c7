"""Benchmarks' names, shortened for display."""

import re
from collections import Counter


def split_name(name: str) -> tuple[str, str]:
    """A name's modules, which can be shown faintly, and the part that tells it from others."""
    match = re.match(r"(?:[\w/.-]+::)+(?=.)|(?:\w+\.)+(?=\w+\.\w+(?:\(|$))", name)
    return (match[0], name[match.end() :]) if match else ("", name)


def short_names(names: list[str]) -> list[str]:
    """Names without their modules, wherever that still tells them apart."""
    tails = [split_name(name)[1] for name in names]
    owners = Counter(tail for _, tail in set(zip(names, tails, strict=True)))
    return [tail if owners[tail] == 1 else name for name, tail in zip(names, tails, strict=True)]
