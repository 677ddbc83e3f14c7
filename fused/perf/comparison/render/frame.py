"""A comparison as a pandas DataFrame."""

import math
from dataclasses import asdict

import pandas as pd

from fused.perf.comparison.model import ComparisonData, Ratio, Row

_COLUMNS = ["benchmark", "verdict", "base", "head", "unit"]


def to_frame(comparison: ComparisonData) -> pd.DataFrame:
    """`change` is head over base, less one. `speedup` is above one where head is better."""
    records = [_record(row, comparison.base.label) for row in comparison.rows]
    return pd.DataFrame(records) if records else pd.DataFrame(columns=_COLUMNS)


def _record(row: Row, base_label: str) -> dict[str, object]:
    sides = {"base": row.base, "head": row.head}
    record: dict[str, object] = {
        "benchmark": row.name,
        "verdict": str(row.verdict),
        **{key: side.value if side else math.nan for key, side in sides.items()},
        "unit": row.unit,
        **_interval("change", row.ratio, offset=-1),
        **_interval("speedup", row.speedup),
    }
    for key, side in sides.items():
        record[f"{key}_spread"] = side.spread if side and side.spread is not None else math.nan
        if side and side.memory:
            record |= {f"{key}_{name}": value for name, value in asdict(side.memory).items()}
    record |= {"exact": row.exact, "replicates": row.replicates, "note": row.note}
    record["reached"] = row.reached
    if row.calls is not None:
        record["calls"] = row.calls
    if row.check:
        record["check"] = str(row.check)
    if row.bytes_moved is not None or row.flops is not None:
        record |= {"bytes_moved": row.bytes_moved, "flops": row.flops}
    if (best := row.fastest_peer) and best.ratio:
        record["fastest_peer"] = best.name or base_label
        record |= _interval("peer_speedup", best.ratio.inverse())
    for peer in row.peers:
        value = peer.measurement.value if peer.measurement else math.nan
        record[f"peer_{peer.name}" if peer.name in record else peer.name] = value
    for name, setting in row.params.items():
        record[f"param_{name}" if name in record else name] = setting
    return record


def _interval(name: str, ratio: Ratio | None, offset: float = 0) -> dict[str, float]:
    values = (ratio.estimate, ratio.low, ratio.high) if ratio else (None, None, None)
    return {
        name + suffix: math.nan if value is None else value + offset
        for suffix, value in zip(("", "_low", "_high"), values, strict=True)
    }
