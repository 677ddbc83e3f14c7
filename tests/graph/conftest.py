import pytest

from fused.graph.following.preference import Preference


@pytest.fixture(autouse=True)
def _the_graph_answers(monkeypatch):
    """Or a small model would answer for itself, and be compared with itself."""
    monkeypatch.setattr(Preference, "measure", lambda *_: None)
    monkeypatch.setattr(Preference, "takes_the_model", lambda *_: False)
