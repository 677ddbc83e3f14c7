"""Errors that a user can act on, and the exit status that each one means."""

import importlib.util
from enum import IntEnum


class ExitStatus(IntEnum):
    OK = 0
    REGRESSION = 1
    USAGE = 2
    INCOMPLETE = 3


class FusedError(Exception):
    """The base class of our errors.

    The message names the cause and the fix, so the command line shows no traceback.

    Example:
        >>> try:
        ...     fused.perf.load("no such file")
        ... except fused.FusedError:
        ...     print("refused")
        refused
    """

    status = ExitStatus.INCOMPLETE


class UsageError(FusedError, ValueError):
    """Wrong use or set-up. A command exits with status 2.

    Example:
        >>> try:
        ...     fused.bench(threads=0)
        ... except fused.UsageError:
        ...     print("refused")
        refused
    """

    status = ExitStatus.USAGE


class IncompleteError(FusedError):
    """Something failed, or there was nothing to measure. A command exits with status 3.

    Example:
        >>> int(fused.IncompleteError.status)
        3
    """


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
