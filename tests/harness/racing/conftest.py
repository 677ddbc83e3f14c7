import pytest

from fused.harness.racing import running, surroundings
from tests.measure.timing.device import Device


@pytest.fixture
def device(monkeypatch):
    device = Device()
    monkeypatch.setattr(running, "wall_clock", device.stopwatch)
    # Waiting for a thread that another test left behind would add real time to the pretended.
    monkeypatch.setattr(surroundings, "_is_runnable", lambda thread: False)
    monkeypatch.setattr(surroundings, "thread_cpu_seconds", lambda thread: 0)
    return device
