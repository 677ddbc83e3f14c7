"""Gives the workers that will take turns new processes, all begun in the same way."""

import random
from collections.abc import Sequence
from contextlib import suppress

from fused.measure.workers.connection import WorkerError
from fused.measure.workers.handle import Worker
from fused.measure.workers.import_plan import common_steps
from fused.measure.workers.parents import ForkParents, NotSharedError


def restart_together(
    workers: Sequence[Worker], modules: Sequence[str], sweep: int, parents: ForkParents
) -> None:
    """All are forks of one parent, or none is.

    With a parent each, the luck of those few processes would look like a change in every pair.
    """
    first = workers[0]
    is_alike = all(worker.setting == first.setting for worker in workers)
    steps = common_steps([worker.steps for worker in workers]) if is_alike else ()
    while True:
        parent = parents.parent(first.build, first.setting, steps, sweep)
        if not (sweep or parent) and all(worker.is_fresh for worker in workers):
            return  # Those that found the cases will do.
        try:
            order = random.sample(workers, len(workers))
            for worker in order:
                worker.restart(modules, sweep, parent)
            for worker in order:
                with suppress(WorkerError):  # Each case will try again, and report it as its own.
                    worker.wait_until_ready()
        except NotSharedError as error:
            parents.limit(first.setting, parents.usable(first.setting, steps), error)
        else:
            return
