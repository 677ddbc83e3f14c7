import pytest
import torch

from fused import ops
from fused.launch.settings import using_backend
from tests.ops.backends import TARGETS, as_params, is_routine

# The op that stands for all of them on the other targets. It is the quickest to compile.
_WITNESS = "softmax"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if "on" not in params or is_routine(*params["on"]):
            continue
        if params["example"].op_name != _WITNESS or params["on"][1] != torch.float32:
            item.add_marker(pytest.mark.exhaustive)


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
