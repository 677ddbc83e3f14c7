"""Looks up torch's private names, and says which one a newer torch has dropped."""

import pkgutil
from typing import Any

import torch

from fused.errors import UsageError

_PATHS: list[str] = []


class MissingNameError(UsageError):
    def __init__(self, path: str) -> None:
        super().__init__(
            f"torch {torch.__version__} has no {path.replace(':', '.')}, which fused-bench needs; "
            "upgrade fused-bench, or install torch 2.13"
        )


class PrivateName:
    """`path` is module:attribute. The module is imported only when the name is needed."""

    def __init__(self, path: str) -> None:
        self.path = path
        _PATHS.append(path)

    def find(self) -> Any:
        return _find(self.path)


def private(path: str) -> Any:
    """For a name that `import torch` has loaded."""
    return PrivateName(path).find()


def check_names() -> None:
    for path in _PATHS:
        _find(path)


def _find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        raise MissingNameError(path) from None
