import pytest

from fused import ops
from tests.ops.conftest import _one_thread_by_default, _target, anywhere  # noqa: F401


@pytest.fixture(autouse=True)
def _no_falling_back(request):
    if "may_fall_back" in request.fixturenames:
        yield
    else:
        with ops.require_kernels():
            yield


@pytest.fixture
def may_fall_back():
    """For tests of the calls that take plain torch."""
