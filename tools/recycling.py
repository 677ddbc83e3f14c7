"""Times an op with and without the pool of freed results, under the process's own malloc.

Example: python -m tools.recycling
"""

import statistics
from functools import partial

import torch

from fused import ops
from fused.benchmarks.process import measuring_with
from fused.measure.timing.timer import Call, take_turns, wall_clock

_WIDTH, _ROWS = 3072, (1024, 4096)
_LIMITS = {"without": 0, "with": 512 << 20}
_CALLS = 3


def _turn(call: Call, limit: int) -> float:
    ops.limit_recycling(limit)
    call()  # Fills the pool.
    return wall_clock()(call, _CALLS) / _CALLS


def main() -> None:
    with measuring_with(threads=1):
        for rows in _ROWS:
            x = torch.randn(rows, _WIDTH)
            call = partial(ops.gelu, x, torch.randn(_WIDTH))
            turns = {name: partial(_turn, call, limit) for name, limit in _LIMITS.items()}
            times = take_turns(turns, seconds=2, min_rounds=10)
            without, kept = (statistics.median(times[name]) for name in _LIMITS)
            print(
                f"bias_gelu {rows}x{_WIDTH}, {x.nbytes >> 20} MiB: {without * 1e3:.1f} ms without "
                f"the pool, {kept * 1e3:.1f} ms with it, {without / kept:.2f}×"
            )


if __name__ == "__main__":
    main()
