"""Gives each side of a pair an equal mix of the machine's free pages.

Pages differ in speed, with how the TLB and a virtual machine's host map them, and they are handed
out in long runs. So one process can stream its data 10% faster than its twin. Pages that were
just freed are the next to be used, which lets them be dealt like cards.
"""

import mmap
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from fused.measure.timing.cores import pinned

# Less than this stays in the caches. More takes too long to deal, and averages out by itself.
_LEAST_BYTES, _MOST_BYTES = 4 << 20, 512 << 20
# Single pages would slow both sides by a third, since neighbours share an entry in the TLB.
_RUN_BYTES = 64 << 10


def is_worth_dealing(held: int) -> bool:
    return sys.platform == "linux" and _LEAST_BYTES <= held <= _MOST_BYTES


@contextmanager
def dealer(held: int, sides: int, cores: list[int]) -> Iterator[Callable[[], None]]:
    """What to call before each side is set up, where a side holds about `held` bytes."""
    runs, deck = -(-held // _RUN_BYTES), None
    if sides > 1 and is_worth_dealing(held):
        # The deck is no larger than what the sides will take. If it is refused, so will they be.
        with suppress(OSError), pinned(cores):
            flags = mmap.MAP_PRIVATE | mmap.MAP_POPULATE
            deck = mmap.mmap(-1, sides * runs * _RUN_BYTES, flags=flags)
    if deck is None:
        yield lambda: None
        return
    order = random.sample(range(sides * runs), sides * runs)

    def deal() -> None:
        with pinned(cores):  # Each core keeps its own list of the pages that it has freed.
            for _ in range(runs):
                deck.madvise(mmap.MADV_DONTNEED, order.pop() * _RUN_BYTES, _RUN_BYTES)

    with deck:
        yield deal
