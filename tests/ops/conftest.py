import pytest
import torch

from fused import ops
from fused.launch.settings import using_backend
from fused.ops.pair import PairOp
from tests.ops.backends import TARGETS, as_params, is_routine

# The op that stands for all of them on the other targets. It is the quickest to compile.
_WITNESS = ("softmax", torch.float32)
# Between them they sum a gradient down columns and along rows.
_PAIR_WITNESSES = ("gelu-bias_tanh", "elementwise-channel")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    repeats = set()
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if "on" not in params:
            continue
        example, (target, dtype) = params["example"], params["on"]
        if _repeats_a_formula(example, target, dtype):
            repeats.add(item)
        elif not is_routine(target, dtype) and (example.op_name, dtype) != _WITNESS:
            item.add_marker(pytest.mark.exhaustive)
    items[:] = [item for item in items if item not in repeats]


def _repeats_a_formula(example, target, dtype):
    """Each formula is a build of its own, from parts that tests/formula runs everywhere."""
    is_home = is_routine(target, dtype) and dtype == torch.float32
    return isinstance(example.op, PairOp) and not is_home and str(example) not in _PAIR_WITNESSES


@pytest.fixture(autouse=True)
def _one_thread_by_default(threads):
    threads(1)


@pytest.fixture(scope="module", params=as_params(TARGETS), ids=lambda target: target.name)
def _target(request):
    if request.param.missing:
        pytest.skip(request.param.missing)
    return request.param


@pytest.fixture
def anywhere(_target):
    """Runs a test on each target in backends.py, with no falling back to a reference."""
    with using_backend(_target.backend, _target.device), ops.require_kernels():
        yield _target
