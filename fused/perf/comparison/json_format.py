"""A comparison as versioned JSON, and back. Readers ignore fields that they do not know."""

import dataclasses
import json
import math
import types
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

from fused.errors import UsageError
from fused.perf.comparison.model import Comparison

FORMAT = "fused-comparison"
VERSION = 1


def to_json(comparison: Comparison) -> str:
    """One line for each field and each row, so that a stored file diffs well."""
    data = {"format": FORMAT, "version": VERSION, **finite(dataclasses.asdict(comparison))}
    rows = ",\n".join(f"    {json.dumps(row)}" for row in data.pop("rows"))
    fields = "".join(f"  {json.dumps(key)}: {json.dumps(value)},\n" for key, value in data.items())
    return f'{{\n{fields}  "rows": [\n{rows}\n  ]\n}}\n'


def from_json(text: str) -> Comparison:
    try:
        return from_dict(json.loads(text))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"not a comparison: the text is not valid JSON ({error})") from None


def from_file(path: Path) -> Comparison:
    from fused.perf.results.readers.documents import read_documents

    try:
        return from_dict(read_documents(path)[-1])
    except UsageError as error:
        raise UsageError(f"cannot read {path}: {error}") from None


def from_dict(data: object) -> Comparison:
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise UsageError(f'not a comparison: expected an object with "format": "{FORMAT}"')
    if data.get("version") != VERSION:
        raise UsageError(
            f"this comparison has format version {data.get('version')!r}, and this fused-bench "
            f"reads version {VERSION}; upgrade fused-bench"
        )
    try:
        comparison: Comparison = decode(Comparison, data)
        for row in comparison.rows:
            ratios = [row.ratio, *(peer.ratio for peer in row.peers)]
            if any(ratio and not ratio.estimate > 0 for ratio in ratios):
                raise ValueError(f"{row.name} has a ratio that is not positive")
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"this comparison is damaged: {error}") from None
    return comparison


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


_hints = cache(get_type_hints)


def decode(kind: Any, value: Any) -> Any:
    """Build `kind` from parsed JSON, checking it against the dataclasses' own annotations."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is types.UnionType:
        return None if value is None else decode(arguments[0], value)
    if origin is tuple:
        return tuple(decode(arguments[0], item) for item in _expect(list, value))
    if origin is dict:
        return {key: decode(arguments[1], item) for key, item in _expect(dict, value).items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        given = _expect(dict, value)
        hints = _hints(kind).items()
        return kind(**{key: decode(hint, given[key]) for key, hint in hints if key in given})
    if issubclass(kind, Enum):
        return kind(value)
    if kind is float and not isinstance(value, float):
        return math.nan if value is None else float(_expect(int, value))
    return _expect(kind, value)


def _expect(kind: type, value: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind.__name__}, found {repr(value)[:40]}")
    return value
