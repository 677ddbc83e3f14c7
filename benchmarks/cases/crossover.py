"""Where a reduction starts to gain from more workers: one worker, all, and the op's own choice."""

import sys
from dataclasses import replace
from functools import partial

import torch

from ..case import (
    FUSED,
    Builder,
    Case,
    Implementation,
    Mode,
    PreparedCase,
    UnavailableError,
    installed_ops,
)
from ..workload import Shape, Workload
from .softmax import CROSS_ENTROPY, SOFTMAX
from .sums import SUM, SUM_SQUARES

ONE_WORKER = "one worker"
PARALLEL = "parallel"

# Decades, with half-decades where the crossover is likely to fall.
_ELEMENTS = sorted([10**power for power in range(9)] + [3 * 10**power for power in (3, 4, 5)])
_ROW_WIDTH = 100


def _prepare(workload: Workload, case: Case, device: torch.device) -> PreparedCase:
    ops = installed_ops("parallel_threshold")
    if device.type != "cpu" or torch.get_num_threads() < 2:
        raise UnavailableError("the crossover needs two or more CPU threads: pass --threads 2")
    prepared = workload.prepare(case, device)
    fused = prepared.implementations[FUSED]

    def switching_at(elements: int) -> Implementation:
        return replace(fused(), turn=partial(ops.parallel_threshold, elements))

    implementations: dict[str, Builder] = {
        ONE_WORKER: partial(switching_at, sys.maxsize),
        FUSED: fused,
        PARALLEL: partial(switching_at, 0),
    }
    return replace(prepared, implementations=implementations, peers={}, stages=(PARALLEL,))


def _rows(elements: int) -> Shape:
    width = min(elements, _ROW_WIDTH)
    return elements // width, width


CASES = [
    Case(
        workload=f"{workload.name}_workers",
        shape=_rows(elements) if by_rows else (elements,),
        dtype="float32",
        mode=Mode.FORWARD,
        groups=frozenset(["crossover"]),
        prepare=partial(_prepare, workload),
        baseline=ONE_WORKER,
    )
    for workload, by_rows in (
        (SUM, False),
        (SUM_SQUARES, False),
        (SOFTMAX, True),
        (CROSS_ENTROPY, True),
    )
    for elements in _ELEMENTS
]
