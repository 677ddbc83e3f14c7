"""Builds a comparison's rows from raw measurements."""

from collections.abc import Collection, Mapping

from fused.perf.comparison.model import (
    DEFAULT_CONFIDENCE,
    DEFAULT_MIN_EFFECT,
    Measurement,
    Memory,
    Peer,
    Ratio,
    Row,
    Verdict,
)
from fused.perf.comparison.paired import Replicates, direction, judge, paired_ratio, summarise

# Enough to draw a distribution, without megabytes of JSON.
_STORED_SAMPLES = 200


def paired_row(
    name: str,
    times: Mapping[str, Replicates],
    *,
    base: str = "before",
    head: str = "after",
    memory: Mapping[str, Memory] | None = None,
    floors: Collection[str] = (),
    params: Mapping[str, str] | None = None,
    alpha: float = 1 - DEFAULT_CONFIDENCE,
    min_effect: float = DEFAULT_MIN_EFFECT,
) -> Row:
    """A row from implementations timed in turns. Those other than `base` and `head` are peers.

    `times[implementation][replicate][round]` is seconds per call. For rounds from a single process,
    `statistics.stretches` makes the replicates.
    """
    measured = {
        key: pooled(replicates, (memory or {}).get(key)) for key, replicates in times.items()
    }
    ratios = {key: paired_ratio(times[key], times[head], alpha) for key in times if key != head}
    ratio = ratios.pop(base)
    return Row(
        name,
        judge(ratio, min_effect),
        measured[base],
        measured[head],
        ratio,
        replicates=len(times[head]),
        params=dict(params or {}),
        peers=tuple(Peer(key, measured[key], ratios[key], key in floors) for key in ratios),
    )


def exact_row(
    name: str, base: float, head: float, unit: str, higher_is_better: bool = False
) -> Row:
    """A row for a quantity without noise, where any difference is a change."""
    verdict = Verdict.UNCHANGED if base == head else direction(head > base, higher_is_better)
    ratio = Ratio(*[head / base] * 3) if base > 0 and head > 0 else None
    return Row(
        name, verdict, Measurement(base), Measurement(head), ratio, unit, higher_is_better, True
    )


def pooled(replicates: Replicates, memory: Memory | None = None) -> Measurement:
    """One side's summary over all its replicates, keeping an evenly spaced set of the samples."""
    samples = [value for rounds in replicates for value in rounds]
    summary = summarise(samples)
    step = -(-len(samples) // _STORED_SAMPLES)
    return Measurement(summary.value, summary.spread, tuple(samples[::step]), memory)
