"""Taking measurements: the timer, worker processes and checkouts.

Its names resolve on first use, because workers import this package where `fused` may not exist.
"""

import importlib
from typing import Any

# Public name -> the module that defines it.
_EXPORTS = {"Project": "project.config", "measure_revision": "comparing.one_revision"}
__all__ = [*_EXPORTS]


def __getattr__(name: str) -> Any:
    if name in _EXPORTS:
        return getattr(importlib.import_module(f"{__name__}.{_EXPORTS[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
