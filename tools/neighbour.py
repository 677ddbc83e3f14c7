"""A process that makes the machine as noisy as a shared one."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# Copies far more than any cache holds, until its parent goes.
_NEIGHBOUR = """
import os, numpy
parent, source, target = os.getppid(), numpy.ones(2**25), numpy.ones(2**25)
while os.getppid() == parent:
    target[:] = source
"""


@contextmanager
def busy_neighbour() -> Iterator[None]:
    neighbour = subprocess.Popen([sys.executable, "-c", _NEIGHBOUR])
    try:
        yield
    finally:
        neighbour.kill()
        neighbour.wait()
