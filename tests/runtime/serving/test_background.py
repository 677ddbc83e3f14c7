"""Captures are made away from the live model and its process."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn, randn

import fused
from fused.runtime import FallbackWarning, usage, warm_up
from fused.runtime.serving import background, blueprints, child, following
from tests.runtime.support import assert_like, served

pytestmark = pytest.mark.usefixtures("without_gradients")


def mlp():
    return nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)).eval()


@pytest.fixture
def held_back(monkeypatch):
    """No capture starts before this is set. An Event has a lock, which a fork could find held."""
    released, run = [], child.run

    def run_later(*given):
        while not released:
            time.sleep(0.005)
        return run(*given)

    monkeypatch.setattr(child, "run", run_later)
    yield (go := SimpleNamespace(set=lambda: released.append(True)))
    go.set()


def test_calls_neither_wait_for_a_capture_nor_trace(held_back, monkeypatch):
    model, x, export, here = mlp(), randn(3, 8), torch.export.export, os.getpid()
    monkeypatch.setattr(
        torch.export, "export", lambda *a, **k: os.getpid() != here and export(*a, **k)
    )
    wanted = model(x)
    fused.optimize_(model)
    assert_like([model(x) for _ in range(3)], [wanted] * 3)
    assert (usage(model).waiting, usage(model).served) == (3, 0)
    held_back.set()
    assert_like(served(model, x), wanted)
    assert usage(model).captures == 1


def test_a_capture_has_the_request_as_it_was_though_the_caller_reuses_its_tensor(held_back):
    model, ids = fused.optimize_(nn.Embedding(4, 2)), torch.arange(3)
    model(ids)
    ids.fill_(99)
    held_back.set()
    warm_up(model)
    model(torch.arange(3))
    assert usage(model).served == 1


@pytest.mark.parametrize("effect", ["list", "open file", "new file", "shared memory", "print"])
@pytest.mark.filterwarnings("ignore::fused.runtime.FallbackWarning")
def test_no_effect_of_a_hook_happens_twice(effect, tmp_path, capfd):
    model, seen, count = mlp(), [], torch.zeros(()).share_memory_()
    with (tmp_path / "log").open("ab", buffering=0) as log:
        hook = {
            "list": lambda *_: seen.append(1),
            "open file": lambda *_: log.write(b"1") and None,
            "new file": lambda *_: (tmp_path / str(len(list(tmp_path.iterdir())))).touch(),
            "shared memory": lambda *_: (count.add_(1), None)[1],
            "print": lambda *_: print(end="1", flush=True),
        }[effect]
        model[0].register_forward_hook(hook)
        fused.optimize_(model)
        for _ in range(3):
            model(randn(3, 8)), warm_up(model)
    files = len(list(tmp_path.iterdir())) - 1 + (tmp_path / "log").stat().st_size
    assert len(seen) + files + count + len(capfd.readouterr().out) == 3


@pytest.mark.parametrize("place", ["custom op", "finally"])
@pytest.mark.filterwarnings("ignore::fused.runtime.FallbackWarning")
def test_code_that_no_observer_stops_writes_no_file_twice(place, tmp_path):
    def logged(x: torch.Tensor) -> torch.Tensor:
        with (tmp_path / "log").open("a") as log:
            log.write("1")
        return x.clone()

    def unwinding(x):
        try:
            return x * tmp_path.exists()
        finally:
            logged(x)

    op = torch.library.custom_op("fused_test::logged", logged, mutates_args=())
    op.register_fake(torch.empty_like)
    model, step = mlp(), op if place == "custom op" else unwinding
    model[0].register_forward_hook(lambda _, __, y: step(y))
    fused.optimize_(model)
    for _ in range(3):
        model(randn(3, 8)), warm_up(model)
    assert (tmp_path / "log").read_text() == "111"


@pytest.mark.filterwarnings("ignore::fused.runtime.FallbackWarning")
def test_a_module_that_nothing_serves_is_rarely_checked_and_yet_is_served_again(monkeypatch):
    model, x, checks, attempt = mlp(), randn(3, 8), [], following.Follower.attempt
    monkeypatch.setattr(following.Follower, "attempt", lambda *a: checks.append(1) or attempt(*a))
    with model[0].register_forward_hook(lambda *_: print(end="")):
        fused.optimize_(model)(x), warm_up(model)
        for _ in range(100):
            model(x)
    assert (len(checks) < 20, usage(model).fallbacks) == (True, 100)
    for _ in range(32):
        model(x)
    served(model, x)


def test_a_child_that_crashes_costs_only_the_speed(monkeypatch):
    monkeypatch.setattr(blueprints, "examine", lambda *_, **__: signal.raise_signal(signal.SIGKILL))
    model, x = mlp(), randn(3, 8)
    wanted = model(x)
    fused.optimize_(model)(x), warm_up(model)
    with pytest.warns(FallbackWarning, match="crashed or hung"):
        assert_like(model(x), wanted)


def test_a_child_that_waits_for_a_lock_of_its_parent_s_is_ended(monkeypatch):
    monkeypatch.setattr(child, "_LONGEST_IDLE_SECONDS", 1)

    def wait_for_ever():
        with child.ended_if_idle():
            threading.Event().wait()

    with pytest.raises(child.ChildError):
        child.run(wait_for_ever)


def test_a_process_that_is_forked_during_a_capture_makes_its_own(held_back):
    model, x = mlp(), randn(3, 8)
    wanted = model(x)
    fused.optimize_(model)(x)

    def in_the_fork():
        held_back.set()
        assert_like(served(model, x), wanted)

    (process := multiprocessing.get_context("fork").Process(target=in_the_fork)).start()
    process.join()
    assert process.exitcode == 0


def test_where_no_child_can_capture_warm_up_does(monkeypatch):
    monkeypatch.setattr(following.Follower, "can_fork", lambda *_: False)
    monkeypatch.setattr(child, "run", lambda *_: 1 / 0)
    model, x = mlp(), randn(3, 8)
    wanted = model(x)
    assert_like(served(fused.optimize_(model), x), wanted)


@pytest.mark.filterwarnings("ignore::fused.runtime.FallbackWarning")
def test_a_capture_that_ends_after_deoptimize_leaves_no_mark(held_back):
    model = nn.Sequential(mlp())
    model.register_forward_hook(lambda *_: None)
    model[0].register_forward_hook(lambda *_: print(end=""))
    fused.optimize_(model)(randn(3, 8))
    fused.deoptimize_(model)
    held_back.set()
    served(fused.optimize_(mlp()), randn(3, 8))  # Jobs run in turn.
    assert not any("forward" in vars(module) for module in model.modules())


ENDING = """
import time, torch, fused
from fused.runtime.serving import blueprints
blueprints.examine = lambda *_, **__: [sum(range(999)) for _ in iter(int, 1)]
with torch.no_grad():
    fused.optimize_(torch.nn.Linear(2, 2))(torch.ones(2))
time.sleep(0.5)
"""


ENDING_WITHIN_AN_OP = """
import functools, json, time, torch
from fused.runtime.serving import background
torch.set_num_threads(1)
work = lambda job: torch.linalg.matrix_power(torch.ones(2500, 2500), 16)
background.submit(1, background.Job(work, None))
time.sleep(0.2)
# This keeps the interpreter ending until the op returns.
json.slow = type("Slow", (), {"__del__": functools.partial(time.sleep, 5)})()
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize("program", [ENDING, ENDING_WITHIN_AN_OP], ids=["capture", "op"])
def test_a_program_ends_cleanly_during_a_job(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, b"")


def test_the_hook_that_gives_way_outlives_its_removal():
    """Or a collection at the wrong moment has Python 3.11 call it after it is freed."""
    held = []

    def remove(_):
        hook = weakref.ref(sys.getprofile())
        sys.setprofile(None)
        held.append(hook() is not None)

    background.submit(remove, background.Job(remove, held))
    background.wait({id(held)})
    assert held == [True]
