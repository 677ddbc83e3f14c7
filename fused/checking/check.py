"""The answer of a check, apart from the checks, which need NumPy."""

from enum import StrEnum


class Check(StrEnum):
    """How a contender's results stand to the base's."""

    AGREES = "agrees"
    DIFFERS = "differs"
    UNCHECKED = "not checked"
