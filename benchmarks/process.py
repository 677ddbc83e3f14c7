"""The state of the process that measurements depend on."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

CPU = torch.device("cpu")
# Just under the largest block that glibc will ever keep for reuse.
_LARGE_BLOCK_BYTES = 31 << 20


def settle_allocator() -> None:
    """Put malloc in the state that a long-running model leaves it in.

    glibc hands big blocks back to the kernel until it has seen a bigger one freed. Without this,
    a side with more temporaries pays page faults or not according to which case ran before.
    """
    torch.empty(_LARGE_BLOCK_BYTES, dtype=torch.uint8, device=CPU)


@contextmanager
def measuring_with(threads: int) -> Iterator[None]:
    """Set torch up for measuring, and leave the caller's settings as they were."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    settle_allocator()
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(before)
