"""The line that every chart draws through a history."""

from collections.abc import Sequence

import numpy as np

from fused.perf.regressions.attribution import Change
from fused.perf.regressions.histories import History
from fused.perf.regressions.steps import SIDE


def place_of(change: Change, history: History) -> int:
    """The position of the first value at the new level."""
    return int(history.orders.searchsorted(change.order))


def level_line(history: History, changes: Sequence[Change]) -> list[tuple[float, float]]:
    """Positions and values. It jumps at each change, from exactly its `before` to its `after`."""
    present = np.flatnonzero(np.isfinite(history.judged))
    if not len(present):
        return []
    jumps = [
        (place_of(change, history) - 0.5, level)
        for change in changes
        for level in (change.before, change.after)
    ]
    if not jumps:
        level = float(np.median(history.judged[present]))
        return [(int(present[0]) - 0.5, level), (int(present[-1]) + 0.5, level)]
    # A long stretch may have drifted, so its far end has a level of its own.
    head = history.judged[present[present < jumps[0][0]]]
    tail = history.judged[present[present > jumps[-1][0]]]
    first = float(np.median(head[:SIDE])) if len(head) > SIDE else jumps[0][1]
    last = float(np.median(tail[-SIDE:])) if len(tail) > SIDE else jumps[-1][1]
    return [(int(present[0]) - 0.5, first), *jumps, (int(present[-1]) + 0.5, last)]
