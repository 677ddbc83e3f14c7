"""A comparison as versioned JSON, and back. Readers ignore fields that they do not know."""

import dataclasses
import json
from pathlib import Path
from typing import TypeVar

from fused.errors import UsageError
from fused.perf.comparison.model import ComparisonData
from fused.perf.documents import read_documents
from fused.perf.records import decode, finite

FORMAT = "fused-comparison"
VERSION = 1

_C = TypeVar("_C", bound=ComparisonData)


def to_json(comparison: ComparisonData) -> str:
    """One line for each field and each row, so that a stored file diffs well."""
    data = {"format": FORMAT, "version": VERSION, **finite(dataclasses.asdict(comparison))}
    rows = ",\n".join(f"    {json.dumps(row)}" for row in data.pop("rows"))
    fields = "".join(f"  {json.dumps(key)}: {json.dumps(value)},\n" for key, value in data.items())
    return f'{{\n{fields}  "rows": [\n{rows}\n  ]\n}}\n'


def from_json(kind: type[_C], text: str) -> _C:
    try:
        return from_dict(kind, json.loads(text))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"not a comparison: the text is not valid JSON ({error})") from None


def from_file(kind: type[_C], path: Path) -> _C:
    try:
        return from_dict(kind, read_documents(path)[-1])
    except UsageError as error:
        raise UsageError(f"cannot read {path}: {error}") from None


def from_dict(kind: type[_C], data: object) -> _C:
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise UsageError(f'not a comparison: expected an object with "format": "{FORMAT}"')
    if data.get("version") != VERSION:
        raise UsageError(
            f"this comparison has format version {data.get('version')!r}, and this fused-bench "
            f"reads version {VERSION}; upgrade fused-bench"
        )
    try:
        comparison = decode(kind, data)
        for row in comparison.rows:
            ratios = [row.ratio, *(peer.ratio for peer in row.peers)]
            if any(ratio and not ratio.estimate > 0 for ratio in ratios):
                raise ValueError(f"{row.name} has a ratio that is not positive")
    except ValueError as error:
        raise UsageError(f"this comparison is damaged: {error}") from None
    return comparison
