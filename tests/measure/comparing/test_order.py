from fused.measure.comparing.revisions import compare
from fused.measure.workers.handle import Worker


def test_the_sides_are_set_up_first_in_turn(make_repo, monkeypatch):
    repo = make_repo("def track_n(): return pkg.N")
    commits, opened, real = [repo.commit(N=1), repo.commit(N=2)], [], Worker.open

    def note(worker, *arguments):
        opened.append(worker.build.revision.commit)
        return real(worker, *arguments)

    monkeypatch.setattr(Worker, "open", note)
    compare(*commits, project=repo.path)
    assert opened[::2] in (commits * 2, commits[::-1] * 2)
