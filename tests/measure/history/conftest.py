import pytest

from tests.measure.history.simulation import World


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
