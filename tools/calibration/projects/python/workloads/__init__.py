"""Five kinds of work at four sizes, from about 0.1 ms to 10 ms a call.

A call repeats one step 100 times. A planted commit raises that count in steps.json, so 105 is 5%
more of the very same work, whatever the caches make of it.
"""

import functools
import itertools
import json
import random
from pathlib import Path

import numpy as np

STEPS = json.loads(Path(__file__).with_name("steps.json").read_text())


def interpret(size):
    def step():
        total = 0
        for i in range(24 * size):
            total += i * i

    return step


def allocate(size):
    return lambda: {str(i): [i] for i in range(6 * size)}


def sort(size):
    values = [random.Random(i).random() for i in range(22 * size)]
    return lambda: sorted(values)


def multiply(size):
    side = round(26 * size ** (1 / 3))
    matrix = np.ones((side, side))
    return lambda: matrix @ matrix


def stream(size):
    """Sums its way round 64 MiB, so it competes with a neighbour for memory bandwidth."""
    data, length = np.ones(2**23), 1500 * size
    chunks = itertools.cycle([data[i : i + length] for i in range(0, len(data) - length, length)])
    return lambda: next(chunks).sum()


@functools.cache
def _step(case):
    kind, size = case.split("_")
    return globals()[kind](int(size))


def run(case):
    step = _step(case)
    for _ in range(STEPS[case]):
        step()
