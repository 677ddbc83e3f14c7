import sys

import pytest

from fused.cli.app import main
from tests.measure.history.simulation import World


@pytest.fixture
def world(tmp_path):
    return World(tmp_path / "world")


@pytest.fixture
def fused(monkeypatch, capsys):
    """Run the command in a folder. Returns its exit status, and all that it printed."""

    def run(folder, *arguments):
        monkeypatch.chdir(folder)
        monkeypatch.setattr(sys, "argv", ["fused", *map(str, arguments)])
        monkeypatch.setattr("signal.signal", lambda *_: None)
        with pytest.raises(SystemExit) as stop:
            main()
        printed = capsys.readouterr()
        return stop.value.code, printed.err + printed.out

    return run
