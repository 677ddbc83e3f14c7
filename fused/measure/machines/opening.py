"""Opens this machine or a Dask cluster, as the command line asks."""

from collections.abc import Iterator
from contextlib import contextmanager

from fused.errors import UsageError, require_extra
from fused.measure.comparing.revisions import check_settings
from fused.measure.machines.local import LocalPool
from fused.measure.machines.pool import MachinePool, Settings
from fused.measure.project.config import Project
from fused.measure.workers.parents import ForkParents


@contextmanager
def open_pool(
    project: Project, settings: Settings, scheduler: str | None = None
) -> Iterator[MachinePool]:
    check_settings(threads=settings.threads)
    if scheduler is None:
        with ForkParents() as parents:
            yield LocalPool(project, settings, parents)
        return
    if settings.machine:
        raise UsageError("--machine would put unlike workers in one series; drop it or --scheduler")
    require_extra("cluster", "distributed")
    from fused.measure.machines.dask import connect

    with connect(project, settings, scheduler) as pool:
        yield pool
