import pytest

from tests.ops.backends import TARGETS


def _target(name):
    target = next(target for target in TARGETS if target.name == name)
    if target.missing:
        pytest.skip(target.missing)
    return target


@pytest.fixture(scope="session")
def host():
    return _target("cuda-host")


@pytest.fixture(scope="session")
def gpu():
    return _target("cuda-gpu")


@pytest.fixture(scope="session", params=["cuda-host", "cuda-gpu"])
def target(request):
    return _target(request.param)
