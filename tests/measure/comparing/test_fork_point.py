import pytest

from fused.errors import UsageError
from fused.measure import Project
from fused.measure.comparing.fork_point import resolve_sides


def test_a_branch_that_is_behind(make_repo):
    repo = make_repo()
    fork, trunk = repo.commit(N=1), repo.commit(N=2)
    repo.git("checkout", "-q", "-b", "topic", fork)
    tip = repo.commit(N=3)
    project = Project.of(repo.path)
    sides, notes = resolve_sides(project, f"{trunk}...HEAD", None)
    assert (sides["base"].commit, sides["head"].commit, notes) == (fork, tip, [])
    (note,) = resolve_sides(project, trunk, None)[1]
    assert "1 commit that" in note
    assert f"fused compare {fork[:8]}" in note
    assert resolve_sides(project, fork, None)[1] == []
    with pytest.raises(UsageError, match="both sides"):
        resolve_sides(project, f"{trunk}...HEAD", "HEAD")
