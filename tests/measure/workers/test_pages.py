import sys

import pytest

from fused.measure.comparing.revisions import compare
from fused.measure.workers import pair
from fused.measure.workers.child.process import private_bytes
from fused.measure.workers.pages import dealer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux deals pages")

MIB = 2**20


def test_each_deal_frees_one_share_and_nothing_is_kept():
    start = private_bytes()
    with dealer(32 * MIB, 3, []) as deal:
        held = [private_bytes()]
        for _ in range(2):
            deal()
            held.append(private_bytes())
    held.append(private_bytes())
    assert [(each - start) / MIB for each in held] == pytest.approx([96, 64, 32, 0], abs=3)


@pytest.mark.parametrize(("held", "sides"), [(MIB, 2), (-MIB, 2), (2**40, 2), (32 * MIB, 1)])
def test_nothing_is_dealt_where_it_would_not_help(held, sides):
    start = private_bytes()
    with dealer(held, sides, []) as deal:
        assert private_bytes() - start < MIB
        deal()


def test_a_timed_case_is_dealt_what_it_holds_from_its_first_pair(make_repo, monkeypatch):
    repo = make_repo("""
        class Large:
            def setup(self): self.data = b"x" * 2**25
            def time_it(self): pass
            def track_it(self): return 1
    """)
    commits, dealt = [repo.commit(N=1), repo.commit(N=2)], []
    monkeypatch.setattr(pair, "_REPEATABLE_SECONDS", 60)
    monkeypatch.setattr(
        pair, "dealer", lambda held, *rest: dealt.append(held) or dealer(held, *rest)
    )
    compare(*commits, project=repo.path, bench="track_it")
    assert set(dealt) == {0}
    dealt.clear()
    compare(*commits, project=repo.path, bench="time_it", min_effect=0.4)
    assert 30 * MIB < min(dealt) <= max(dealt) < 70 * MIB
