"""Races generated kernels against eager torch and torch.compile, forward and backward.

Example: python -m tools.formula_check --threads 2 --only snake geglu
"""

import argparse
import math
import statistics
from dataclasses import replace
from pathlib import Path

import torch

import fused
from fused.perf import Comparison
from fused.perf.comparison.model import Row
from tools.formula_check.catalogue import FORMULAS

SHAPES = {"small": (16, 768), "large": (1024, 3072)}


def race(name: str, seconds: float, peers: bool) -> Comparison:
    formula, arguments = FORMULAS[name]
    torch.compiler.reset()
    with fused.ops.require_kernels():
        table = fused.race(
            {"eager": formula, "fused": fused.kernel(formula)},
            shapes=SHAPES,
            inputs=lambda shape: arguments(*shape),
            backward=True,
            peers=["torch.compile"] if peers else False,
            seconds=seconds,
            hard_values=False,
        )
    return replace(table, rows=tuple(replace(r, name=f"{name} {r.name}") for r in table.rows))


def speed_up(row: Row) -> float:
    """Over the faster of eager and torch.compile."""
    rival = row.fastest_peer or row
    return 1 / rival.ratio.estimate if rival.ratio else math.nan


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", default=list(FORMULAS), choices=FORMULAS, metavar="NAME"
    )
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.6, help="for each row")
    parser.add_argument("--eager-only", action="store_true", help="leave torch.compile out")
    parser.add_argument("--out", type=Path, help="a JSON file for the rows")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    rows: list[Row] = []
    for name in arguments.only:
        table = race(name, arguments.seconds, not arguments.eager_only)
        print(f"{name:22}", *(f"{speed_up(row):6.2f}" for row in table.rows), flush=True)
        rows += table.rows
    table = replace(table, rows=tuple(rows))
    print(table)
    ratios = list(map(speed_up, rows))
    mean, least = statistics.geometric_mean(ratios), min(ratios)
    print(f"Against the fastest peer: {mean:.2f}x as a geometric mean, and {least:.2f}x at worst.")
    if arguments.out:
        arguments.out.write_text(table.to_json(), encoding="utf-8")
    return int(any(str(row.check) != "agrees" for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())
