"""Dataclasses to and from parsed JSON."""

import math
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import cattrs

_T = TypeVar("_T")


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def decode(kind: type[_T], data: object) -> _T:
    """Build `kind`, ignoring unknown fields. A `ValueError` says which field is wrong."""
    import cattrs  # Not at the top: a bare GPU host only writes, and may lack this.

    try:
        return _converter().structure(data, kind)
    except cattrs.BaseValidationError as error:
        raise ValueError(cattrs.transform_error(error)[0]) from None


@cache
def _converter() -> "cattrs.Converter":
    import cattrs

    converter = cattrs.Converter()
    # Left to itself it would turn any value into the type wanted, and so hide damage.
    converter.register_structure_hook_func(lambda hint: hint in (str, int, bool), _checked)
    converter.register_structure_hook(
        float, lambda value, _: math.nan if value is None else float(_checked(value, int | float))
    )
    return converter


def _checked(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise ValueError(value)
    return value
