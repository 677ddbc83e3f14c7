"""The host harness can fail: break a kernel in one place, and a launch path's test does."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fused import ops
from fused.launch.build import SOURCES
from fused.launch.kernel import Kernel
from fused.launch.settings import using_backend
from tests.cuda.host.backend import HostBackend
from tests.cuda.paths import PATHS
from tests.ops.test_contract import Setup

KERNEL = Kernel("softmax", "backward", torch.float32)
BARRIER = "__syncthreads();  // every "
# name: the file in csrc/cuda, the text to replace, its replacement, and the harness's complaint
MUTATIONS = {
    "team_barrier_after_writing": ("rows.cuh", f"{BARRIER}warp has written", "", "race"),
    "team_barrier_after_reading": ("rows.cuh", f"{BARRIER}warp has read", "//", "race"),
    "column_barrier_after_writing": ("columns.cuh", f"{BARRIER}thread has written", "", "race"),
    "column_barrier_after_reading": ("columns.cuh", f"{BARRIER}thread has read", "//", "race"),
    "bounds_of_a_load": ("tile.cuh", "if (data && has(k))", "if (data)", "out of bounds"),
    "bounds_of_a_store": ("tile.cuh", "if (has(k)) pack_of", "pack_of", "out of bounds"),
    "bounds_of_columns": ("columns.cuh", "wanted < grid.columns", "true", "out of bounds"),
    "alignment": ("launch.cuh", "uintptr_t(data) % kPackBytes == 0", "true", "misaligned"),
    "shuffle_mask": ("rows.cuh", "exchange(members,", "exchange(kWholeWarp,", "shuffle"),
}


class Mutant(HostBackend):
    """Serves one kernel from changed sources."""

    def __init__(self, name, folder, sound):
        file, old, new, _ = MUTATIONS[name]
        shutil.copytree(SOURCES, folder)
        text = (folder / "cuda" / file).read_text()
        assert text.count(old) == 1, f"{name} no longer applies to {file}"
        (folder / "cuda" / file).write_text(text.replace(old, new))
        super().__init__(folder)
        self._sound = sound

    def build(self, kernel):
        return super().build(kernel) if kernel == KERNEL else self._sound.build(kernel)


@pytest.fixture(scope="module")
def mutants(host, tmp_path_factory):
    root = tmp_path_factory.mktemp("mutants")
    found = {name: Mutant(name, root / name, host.backend) for name in MUTATIONS}
    with ThreadPoolExecutor(os.cpu_count()) as compilers:
        list(compilers.map(lambda mutant: mutant.prepare(KERNEL), found.values()))
    return found


@pytest.mark.parametrize("name", MUTATIONS)
@pytest.mark.exhaustive
def test_a_broken_cuda_kernel_fails(host, mutants, name):
    def check_softmax():
        for path in PATHS:
            if path.example.startswith("softmax"):
                path.check(Setup(host, torch.float32))

    with using_backend(mutants[name]), pytest.raises(ops.ArgumentError, match=MUTATIONS[name][3]):
        check_softmax()


def test_every_cuda_barrier_has_a_mutation():
    barriers = sum(path.read_text().count("__syncthreads") for path in SOURCES.glob("*/*.cu*"))
    assert barriers == sum(old.startswith(BARRIER) for _, old, _, _ in MUTATIONS.values())
