"""Errors that a user can act on, and the exit status that each one means."""

import importlib.util
from enum import IntEnum


class ExitStatus(IntEnum):
    OK = 0
    REGRESSION = 1
    USAGE = 2
    INCOMPLETE = 3


class FusedError(Exception):
    """Its message names the cause and the fix, so the command line shows no traceback."""

    status = ExitStatus.INCOMPLETE


class UsageError(FusedError, ValueError):
    """Wrong use or set-up."""

    status = ExitStatus.USAGE


class IncompleteError(FusedError):
    """Something failed, or there was nothing to measure."""


def summary(error: BaseException) -> str:
    """The first line of another library's error, which may run to pages."""
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0]


def require_extra(extra: str, *modules: str) -> None:
    """Raise unless the modules that an optional extra provides are installed."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise UsageError(
                f"{module} is not installed; it comes with fused-bench's '{extra}' extra: "
                f"run `pip install {_packages_of(extra)}`"
            )


def _packages_of(extra: str) -> str:
    """By their own names, which serves whether this came from a wheel, a URL or a checkout."""
    from importlib import metadata

    try:
        entries = [text.partition(";") for text in metadata.requires("fused-bench") or ()]
    except metadata.PackageNotFoundError:
        entries = []
    packages = [name.strip() for name, _, marker in entries if extra in marker]
    return " ".join(f"'{name}'" for name in packages or [f".[{extra}]"])
