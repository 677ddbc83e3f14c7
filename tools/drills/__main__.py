"""Run as `python -m tools.drills`."""

import random
import tempfile
from contextlib import nullcontext
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from fused.machine import describe_machine
from tools.drills import losses, verdicts
from tools.drills.distortion import distortion
from tools.drills.history import history
from tools.drills.overhead import overhead
from tools.drills.profiles import profiles
from tools.drills.scratch import Scratch
from tools.neighbour import busy_neighbour


class Drill(StrEnum):
    NIGHTLY = "nightly"
    BISECT = "bisect"
    HISTORY = "history"
    KILLS = "kills"
    OVERHEAD = "overhead"
    CLUSTER = "cluster"
    PROFILE = "profile"
    DISTORTION = "distortion"


def main(
    drill: Drill,
    trials: Annotated[
        int | None,
        typer.Option(min=1, help="Bisections or histories (10), or kills or plants (20)."),
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Decides where the faults go.")] = None,
    neighbour: Annotated[bool, typer.Option(help="Saturate memory beside the timings.")] = True,
    keep: Annotated[bool, typer.Option("--keep", help="Leave the scratch folder.")] = False,
) -> None:
    """Plant faults in a scratch repository, and exit 1 if the commands get them wrong.

    nightly: among 40 commits are a 5% slowdown, a memory regression, a speed-up and a broken
    commit. Both culprits and nothing else must be reported, and two more nights must raise no
    alert.

    bisect: `fused bisect` must name a 5% slowdown among 64 commits. `asv find` is run beside it.

    history: `fused report` must blame a 10% slowdown among 16 commits, and no other commit.

    profile: one of 37 functions is 5 to 12% slower. The profile must name it, and name nothing in
    an unchanged case.

    kills: `history` and `nightly` are killed at 20 random moments, and must lose no result or
    alert.

    cluster: one of two Dask workers is killed, and each of 9 commits must be stored once.

    overhead: commits to this project that change no kernel must compile nothing.

    distortion: how much each profiler overstates the time of Python code.

    Example: python -m tools.drills bisect --trials 3
    """
    surroundings = busy_neighbour if neighbour else nullcontext
    chance = random.Random(seed)
    print(describe_machine())
    with tempfile.TemporaryDirectory(prefix="fused-drill-") as temporary:
        folder = Path(tempfile.mkdtemp(prefix="fused-drill-") if keep else temporary)
        match drill:
            case Drill.NIGHTLY:
                with surroundings():
                    passed = verdicts.nightly(Scratch(folder), chance)
            case Drill.BISECT:
                with surroundings():
                    passed = verdicts.bisect(Scratch(folder), chance, trials or 10)
            case Drill.HISTORY:
                with surroundings():
                    passed = history(Scratch(folder), chance, trials or 10)
            case Drill.KILLS:
                passed = losses.kills(Scratch(folder), chance, trials or 20)
            case Drill.OVERHEAD:
                passed = overhead(folder)
            case Drill.CLUSTER:
                passed = losses.cluster(Scratch(folder))
            case Drill.PROFILE:
                with surroundings():
                    passed = profiles(Scratch(folder), chance, trials or 20)
            case Drill.DISTORTION:
                passed = distortion()
    print(("passed" if passed else "FAILED") + (f"; see {folder}" if keep else ""))
    raise typer.Exit(not passed)


if __name__ == "__main__":
    typer.run(main)
