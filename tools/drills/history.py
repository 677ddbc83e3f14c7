"""The drill of whether a stored history alone names the right commit, on real timings."""

import json
import random
import shutil
import sys
import time
from typing import Any

import numpy as np
import pandas as pd

from fused import perf
from tools.drills.scratch import Scratch

_COMMITS = 16


def history(scratch: Scratch, chance: random.Random, trials: int) -> bool:
    """One commit of 16 does 10% more work in one case."""
    right = unaided = wrong = 0
    for trial in range(trials):
        case, place = chance.choice(("loop", "sort", "copy")), chance.randrange(4, _COMMITS - 3)
        base = scratch.commit(f"Begin trial {trial}", loop=100, sort=100, copy=100)
        plant: dict[str, Any] = {case: 110}
        commits = [scratch.commit(f"{i}", **plant if i == place else {}) for i in range(_COMMITS)]
        shutil.rmtree(scratch.results, ignore_errors=True)
        start, folder = time.monotonic(), scratch.folder / "report"
        scratch.run("fused", "history", f"{base}..HEAD")
        scratch.run("fused", "report", "results", "-o", str(folder))
        report = json.loads((folder / "report.json").read_text())
        blamed = {
            (finding["commit"][:8], change["name"])
            for finding in report["regressions"] + report["other_findings"]
            for change in finding["changes"]
            if finding["cause"] == "commit"
        }
        planted = commits[place][:8], f"suite.time_{case}"
        right += planted in blamed
        wrong += len({commit for commit, _ in blamed} - {planted[0]})

        table = perf.load(scratch.results, repo=scratch.repo)
        alone = perf.analyse(table.drop(columns=["reference", "reference_ratio"])).to_frame()
        unaided += planted in zip(alone["commit"], alone["name"], strict=True)
        print(
            f"{case}: found {planted in blamed}, also blamed {sorted(blamed - {planted})}; "
            f"neighbours differ by {_move(table, 'value'):.1%} in time and "
            f"{_move(table, 'reference_ratio'):.1%} in ratio; {time.monotonic() - start:.0f} s",
            file=sys.stderr,
        )
    print(f"found in {right} of {trials} trials ({unaided} without the ratios)")
    print(f"{wrong} other commits were blamed")
    return right >= 0.9 * trials and not wrong


def _move(table: pd.DataFrame, column: str) -> float:
    """The median, from one commit to the next."""
    timed = table[table["unit"] == "seconds"]
    grid = timed.pivot_table(column, "order", "name", observed=True).to_numpy()
    return float(np.nanmedian(np.abs(np.diff(np.log(grid), axis=0))))
