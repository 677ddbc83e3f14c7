import math

import pytest
import torch

from fused.launch import cpu, settings
from fused.runtime.kernels.weight_formats import PANEL_WIDTHS
from fused.runtime.serving import contest
from tests.ops.backends import TARGETS, as_params

_NAMES = {"asan": cpu.usable_instruction_sets()[0], "neon-qemu": "neon"}
_CPU = [
    t for t in TARGETS if _NAMES.get(t.name, t.name) in PANEL_WIDTHS and torch.float32 in t.dtypes
]


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True, scope="module")
def no_contests():
    """Who answers a call must not depend on the machine's load, for a module's fixtures either."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(contest, "_FIRST_ROUND_AFTER", math.inf)
        yield


@pytest.fixture(params=as_params(_CPU), ids=lambda target: target.name)
def panel_width(request):
    """Runs a test on each CPU target that has the runtime's kernels."""
    target = request.param
    if target.missing:
        pytest.skip(target.missing)
    with settings.using_backend(target.backend), settings.require_kernels():
        yield PANEL_WIDTHS[_NAMES.get(target.name, target.name)]
