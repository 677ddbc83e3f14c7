"""Lets go of the originals of packed weights, where a file holds them."""

import ctypes
import mmap
import sys
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor, nn

from fused import torch_compat
from fused.errors import UsageError
from fused.graph.following.follower import warn_of
from fused.launch.layout import span
from fused.runtime.tallies import states_of
from fused.text.units import format_value

# Linux's MADV_PAGEOUT. Unlike MADV_DONTNEED, it loses no page that has been written to.
_PAGE_OUT = 21
Extent = tuple[int, int]  # from one address to before another


def release_weights(model: nn.Module) -> int:
    """Give back the memory of the weights that have been packed, and return how many bytes.

    They must be mapped from a file, as `from_pretrained` and `fused.runtime.load` leave them. The
    model stays whole: whatever reads them again brings them back. Call it after the first calls.
    """
    if sys.platform != "linux":
        raise UsageError("release_weights needs Linux")
    watches = [state.weight_state.watch for state in states_of(model)]
    if not watches:
        raise UsageError("nothing has been packed yet; call the model first")
    files = list(_mapped_files())
    extents = {_pages_of(tensor) for watch in watches for tensor in watch.copied}
    mapped = {e for e in extents if any(start <= e[0] and e[1] <= end for start, end in files)}
    if kept := sum(end - start for start, end in extents - mapped):
        warn_of(
            f"{format_value(kept, 'bytes')} of weights are in no file, and stay in memory; "
            "fused.runtime.save and load the model to have them mapped"
        )
    before = resident_bytes()
    _advise(mapped, _PAGE_OUT)
    # Each call reads a few values of each weight. Reading ahead of those would bring it all back.
    _advise(mapped, mmap.MADV_RANDOM)
    for watch in watches:
        watch.is_quiet()
    _advise(mapped, mmap.MADV_NORMAL)
    return max(before - resident_bytes(), 0)


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def _pages_of(tensor: Tensor) -> Extent:
    start = torch_compat.read_address(tensor)
    end = start + (span(tensor.shape, tensor.stride(), tensor.dtype) if tensor.numel() else 0)
    return start - start % mmap.PAGESIZE, end + -end % mmap.PAGESIZE


def _mapped_files() -> Iterable[Extent]:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, _, _, _, inode, *_ = line.split()
        if int(inode):
            start, end = addresses.split(b"-")
            yield int(start, 16), int(end, 16)


def _advise(extents: Iterable[Extent], advice: int) -> None:
    madvise = ctypes.CDLL(None).madvise
    for start, end in extents:
        madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), advice)
