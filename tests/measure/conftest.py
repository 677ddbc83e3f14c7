import pytest

from tests.measure.projects import Repo
from tests.measure.simulation import World


@pytest.fixture(scope="module", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSED_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("PIP_NO_INDEX", "1")
        yield


@pytest.fixture
def make_repo(tmp_path):
    return lambda suite="def track_n(): return pkg.N", **config: Repo(
        tmp_path / "a répo", suite, **config
    )


@pytest.fixture
def world(tmp_path):
    return World(tmp_path / "world")


@pytest.fixture
def fused(monkeypatch, command):
    """Run the command in a folder. Returns its exit status, and all that it printed."""

    def run(folder, *arguments):
        monkeypatch.chdir(folder)
        status, out, err = command(*arguments)
        return status, err + out

    return run
