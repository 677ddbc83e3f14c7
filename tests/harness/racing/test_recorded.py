"""`record_calls`, and a race on what it recorded."""

import copy
import dataclasses
import functools
import inspect
import threading
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fused
from fused.harness.racing import cold, running
from fused.harness.recording import calls as limits
from fused.perf import Comparison
from fused.perf.comparison.model import Check, Verdict


class Norm(nn.Module):
    def __init__(self, width, eps=1e-6, layer_idx=0):
        super().__init__()
        self.weight, self.variance_epsilon = nn.Parameter(torch.randn(width)), eps
        self.layer_idx = layer_idx

    def forward(self, hidden_states):
        return rms(hidden_states, self.weight, self.variance_epsilon)


def rms(x, weight, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * weight


@torch.library.custom_op("recorded::twice", mutates_args=())
def twice(x: torch.Tensor, times: float = 2.0) -> torch.Tensor:
    return x * times


def two_widths():
    torch.manual_seed(0)
    layers = [Norm(16, layer_idx=0), Norm(16, layer_idx=1), nn.Linear(16, 8), Norm(8)]
    return nn.Sequential(*layers), torch.randn(4, 16)


def counts(calls):
    return {call.name: call.count for call in calls}


def race(*contenders, **options):
    return fused.race(*contenders, seconds=0, hard_values=False, **options)


def test_a_class_has_a_row_for_each_width_whatever_the_layer():
    model, x = two_widths()
    calls = fused.record_calls(lambda: model(x), Norm)
    assert counts(calls) == {"4x16": 2, "4x8": 1}
    assert 0 < calls.share < 1
    assert "3 calls of Norm took" in repr(calls)
    assert "<table" in calls._repr_html_()


def test_a_module_has_only_its_own_calls_also_through_forward():
    model, x = two_widths()
    calls = fused.record_calls(lambda: (model(x), model[1].forward(hidden_states=x)), model[1])
    assert counts(calls) == {"4x16": 2}


def test_a_subclass_counts_once_and_its_parent_is_not_one_of_it():
    class Shifted(Norm):
        def forward(self, x):
            return super().forward(x) + 1

    class Heir(Norm):
        pass

    model, x = nn.Sequential(Shifted(4), Heir(4), Norm(4)), torch.ones(4)
    assert sum(counts(fused.record_calls(lambda: model(x), Norm)).values()) == 3
    assert counts(fused.record_calls(lambda: model(x), Heir)) == {"4": 1}


def test_what_tells_calls_apart_is_in_their_names():
    first, second, x = Norm(4), Norm(4, eps=0.5), torch.ones(2, 4)

    def run():
        first(x), second(x), first(x.half()), first(torch.ones(4, 2).T)

    assert counts(fused.record_calls(run, Norm)) == {
        "2x4, variance_epsilon=1e-06": 1,
        "2x4, variance_epsilon=0.5": 1,
        "2x4 float16": 1,
        "2x4 strided": 1,
    }


def test_a_function_is_seen_under_any_name_and_spelling():
    held, x, w = {"alias": rms}, torch.ones(2, 4), torch.ones(4)
    bound = functools.partial(rms, weight=w)

    def run():
        assert list(inspect.signature(rms).parameters) == ["x", "weight", "eps"]
        rms(x, w), held["alias"](x, w, 1e-6), bound(x), rms(x, eps=0.5, weight=w)

    assert counts(fused.record_calls(run, rms)) == {"2x4, 4": 3, "2x4, 4, eps=0.5": 1}


def test_a_closure_a_method_and_a_callable_object_are_recorded():
    scale, x = 3, torch.ones(2)

    def closure(x, *, shift=1):
        return x * scale + shift

    class Helper:
        def __call__(self, x):
            return self.apply(x)

        def apply(self, x):
            return closure(x)

    helper, other, results = Helper(), Helper(), []
    for of, expected in ((closure, 2), (helper, 1), (helper.apply, 1)):
        calls = fused.record_calls(lambda: results.extend([helper(x), other(x)]), of)
        assert counts(calls) == {"2": expected}
    assert all(each.tolist() == [4, 4] for each in results)


SOFTMAXES = [F.softmax, torch.softmax, torch.Tensor.softmax, torch.ops.aten.softmax]


@pytest.mark.parametrize(
    "of",
    [*SOFTMAXES, torch.ops.aten.softmax.int],
)
def test_every_spelling_of_an_op_is_the_op(of, untimed):
    x = torch.randn(2, 4)

    def run():
        F.softmax(x, dim=1), torch.softmax(x, 1), x.softmax(dim=1), nn.Softmax(1)(x)
        torch.ops.aten.softmax.int(x, 1), torch.log_softmax(x, 1)

    calls = fused.record_calls(run, of)
    assert counts(calls) == {"2x4, dim=1": 5}
    (row,) = race(of, lambda x, axis: x.exp() / x.exp().sum(axis, True), calls=calls).rows
    assert row.check is Check.AGREES


def test_an_op_is_seen_inside_torch_s_own_functions_and_as_an_operator():
    attention, x = nn.MultiheadAttention(8, 2), torch.randn(3, 1, 8)
    assert sum(counts(fused.record_calls(lambda: attention(x, x, x), F.linear)).values()) == 2
    assert counts(fused.record_calls(lambda: (x @ x.mT, x.matmul(x.mT)), torch.matmul)) == {
        "3x1x8, 3x8x1": 2
    }


def test_an_op_of_the_same_name_and_another_meaning_is_no_alias():
    table, ids = torch.randn(5, 4), torch.tensor([1, 2])
    calls = fused.record_calls(
        lambda: (F.embedding(ids, table), torch.embedding(table, ids)), F.embedding
    )
    assert counts(calls) == {"2 int64, 5x4": 1}


@pytest.mark.parametrize("of", [twice, torch.ops.recorded.twice], ids=["definition", "op"])
def test_a_custom_op(of):
    x = torch.ones(3)
    calls = fused.record_calls(lambda: (twice(x), torch.ops.recorded.twice(x, times=2.0)), of)
    assert counts(calls) == {"3": 2}


def test_the_sample_is_the_real_arguments_before_the_call(untimed):
    def scatter_(state, *, rows):
        return state["x"].index_fill_(0, rows[0], 7) * 2

    x, rows = torch.randn(50, 2), torch.tensor([49, 3])
    before = x.clone()
    calls = fused.record_calls(lambda: scatter_({"x": x}, rows=[rows]), scatter_)
    rows.fill_(1000)
    state, kept = (argument.value for argument in calls[0].arguments)
    assert torch.equal(state["x"], before)
    assert kept[0].tolist() == [49, 3]
    (row,) = race(scatter_, lambda state, rows: scatter_(state, rows=rows), calls=calls).rows
    assert row.check is Check.AGREES


def test_a_run_that_raises_leaves_nothing_behind():
    model, x = two_widths()
    codes = Norm.forward.__code__, rms.__code__

    def run():
        model(x)
        raise KeyError("mine")

    for of in (Norm, rms, torch.rsqrt):
        with pytest.raises(KeyError, match="mine"):
            fused.record_calls(run, of)
    assert (Norm.forward.__code__, rms.__code__) == codes
    assert not vars(rms)
    assert not torch.overrides.has_torch_function((x,))


def test_a_call_that_raises_and_other_threads_calls_are_left_out():
    x = torch.ones(4)

    def run():
        with pytest.raises(RuntimeError):
            rms(x, torch.ones(3))
        (thread := threading.Thread(target=rms, args=(x, x, 0.5))).start()
        thread.join()
        rms(x, x)

    assert counts(fused.record_calls(run, rms)) == {"4, 4": 1}


@pytest.mark.parametrize(
    ("run", "of", "message"),
    [
        (lambda: None, F.gelu, "made no call of gelu"),
        (lambda: None, Norm, "made no call of Norm"),
        (torch.ones(1), F.gelu, "what to run first"),
        (lambda: None, "gelu", "records a module class"),
        (lambda: None, len, "records a module class"),
        (lambda: None, int, "records a module class"),
    ],
)
def test_says_what_is_wrong(run, of, message):
    with pytest.raises(fused.UsageError, match=message):
        fused.record_calls(run, of)


def test_a_fused_model_s_own_code_is_recorded():
    model, x = two_widths()
    fast = fused.fuse(model, (x,))
    assert counts(fused.record_calls(lambda: fast(x), Norm)) == {"4x16": 2, "4x8": 1}


@pytest.mark.parametrize(("limit", "value"), [("MOST_KINDS", 2), ("MOST_BYTES", 4 * (1 + 2))])
def test_calls_past_the_limits_are_counted_and_said(monkeypatch, untimed, limit, value):
    monkeypatch.setattr(limits, limit, value)
    calls = fused.record_calls(lambda: [F.gelu(torch.randn(n)) for n in (1, 2, 3, 4, 2)], F.gelu)
    assert counts(calls) == {"1": 1, "2": 2}
    assert "5 calls of gelu" in repr(calls)
    assert "No row for 2 calls" in repr(race(F.gelu, F.gelu, calls=calls))


def test_a_call_that_fills_a_cache_is_not_repeated(untimed):
    class Cache:
        def __init__(self):
            self.keys = [torch.ones(2)]

    def attend(x, cache, stores):
        cache.keys += [x] * stores
        return x + sum(cache.keys)

    def run():
        attend(torch.randn(2), cache, False), attend(torch.randn(2), cache, True)

    cache = Cache()
    calls = fused.record_calls(run, attend)
    table = race(attend, attend, calls=calls)
    assert [(row.name, row.check) for row in table.rows] == [
        ("2, Cache, stores=False", Check.AGREES)
    ]
    assert "would change their Cache" in repr(table)
    assert table.forecast.share == pytest.approx(calls.share)
    assert len(cache.keys) == 2
    with pytest.raises(fused.UsageError, match="nothing is left"):
        race(
            attend,
            attend,
            calls=fused.record_calls(lambda: attend(torch.ones(2), cache, True), attend),
        )


def test_a_norm_is_checked_even_on_equal_rows(untimed):
    norm, x = Norm(16), torch.randn(16).repeat(2, 1, 1)
    (row,) = race(Norm, rms, calls=fused.record_calls(lambda: norm(x), Norm)).rows
    assert row.check is Check.AGREES


@pytest.mark.parametrize(
    "challenger",
    [
        rms,
        lambda x, w, eps: F.rms_norm(x, w.shape, w, eps),
        lambda module, x: rms(x, module.weight, module.variance_epsilon),
        Norm.forward,
    ],
)
def test_a_module_s_attributes_reach_a_function(untimed, challenger):
    model, x = two_widths()
    model[3].variance_epsilon = 0.5
    frame = race(Norm, challenger, calls=fused.record_calls(lambda: model(x), Norm)).to_frame()
    assert dict(zip(frame.benchmark, frame.calls, strict=True)) == {"4x16": 2, "4x8": 1}
    assert set(frame.check) == {"agrees"}


@pytest.mark.parametrize("challenger", [lambda x: F.gelu(x), lambda *a, **k: F.gelu(*a, **k)])
def test_a_default_need_not_be_taken(untimed, challenger):
    calls = fused.record_calls(lambda: nn.GELU()(torch.randn(8)), F.gelu)
    assert race(F.gelu, challenger, calls=calls).rows[0].check is Check.AGREES


def test_a_contender_that_does_not_fit_is_refused_at_once():
    tanh = fused.record_calls(lambda: nn.GELU("tanh")(torch.randn(8)), F.gelu)
    with pytest.raises(fused.UsageError, match="no parameter for approximate"):
        race(F.gelu, lambda x: x, calls=tanh)
    model, x = two_widths()
    norms = fused.record_calls(lambda: model(x), Norm)
    with pytest.raises(fused.UsageError, match=r"takes gamma.*weight"):
        race(Norm, lambda x, gamma: x, calls=norms)
    with pytest.raises(fused.UsageError, match="their own inputs"):
        race(Norm, rms, calls=norms, shapes=[(1, 2)])
    with pytest.raises(fused.UsageError, match="record_calls returns"):
        race(Norm, rms, calls=[(x,)])


def test_racing_leaves_the_model_s_state_alone(untimed):
    model = nn.Sequential(nn.BatchNorm1d(4))
    calls = fused.record_calls(lambda: model(torch.randn(8, 4)), nn.BatchNorm1d)
    before = copy.deepcopy(model.state_dict())
    race(nn.BatchNorm1d, nn.BatchNorm1d, calls=calls)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, torch.enable_grad, lambda: torch.autocast("cpu")]
)
def test_a_row_is_raced_in_the_modes_of_its_call(untimed, mode):
    def state():
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return *modes, torch.is_autocast_enabled("cpu")

    def challenger(x, weight, eps):
        seen.add(state())
        return rms(x, weight, eps)

    (model, x), seen = two_widths(), set()
    with mode():
        calls, expected = fused.record_calls(lambda: model(x), Norm), state()
    assert {row.check for row in race(Norm, challenger, calls=calls).rows} == {Check.AGREES}
    assert seen == {expected}


def test_an_op_in_place_that_was_called_with_gradients(untimed):
    model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(inplace=True))
    calls = fused.record_calls(lambda: model(torch.randn(2, 4)), nn.ReLU)
    (row,) = race(nn.ReLU, lambda x: x.clamp_(min=0), calls=calls).rows
    assert row.check is Check.AGREES


def test_a_training_step_s_gradients_are_raced_and_counted(untimed):
    model, x = two_widths()
    calls = fused.record_calls(lambda: model(x).sum().backward(), Norm)
    assert [call.backward_count for call in calls] == [call.count for call in calls]
    assert "pass backward=True" in repr(race(Norm, rms, calls=calls))
    table = race(Norm, lambda x, weight: rms(x, weight.detach()), calls=calls, backward=True)
    assert [row.check for row in table.rows] == [Check.AGREES] * 2 + [Check.DIFFERS] * 2
    assert "total +backward" in repr(table)
    assert table.forecast.gain is None


def test_the_total_and_the_gain_follow_from_counts_and_shares(monkeypatch, untimed):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def op(x):
        clock[0] += len(x)
        return -x

    def run():
        clock[0] += 10
        return [op(torch.randn(n)) for n in (2, 2, 2, 4)]

    calls = fused.record_calls(run, op)
    monkeypatch.setattr(time, "perf_counter", time.monotonic)
    table = race({"eager": op, "mine": torch.neg}, calls=calls)
    assert [(row.calls, row.verdict) for row in table.rows] == [
        (3, Verdict.FASTER),
        (1, Verdict.FASTER),
    ]
    # The challenger takes half the time of an op that is half the run.
    assert (table.forecast.share, table.forecast.gain) == pytest.approx((0.5, 4 / 3))
    total = next(line for line in repr(table).splitlines() if line.startswith("total"))
    assert total.split()[:7] == ["total", "4", "4.00", "s", "2.00", "s", "2.00×"]
    assert "50.0% of the run's 20.0 s, which with mine would be 15.0 s (-25.0%)" in repr(table)
    assert Comparison.from_json(table.to_json()) == table


def test_a_short_call_is_forecast_with_caches_as_cold_as_the_run_s(monkeypatch):
    warm = {"eager": [40e-6] * 10, "mine": [30e-6] * 10}
    monkeypatch.setattr(running, "time_implementations", lambda *_: warm)
    calls = fused.record_calls(lambda: F.gelu(torch.randn(8)), F.gelu)
    calls[0].seconds, calls = 100e-6, dataclasses.replace(calls, run_seconds=1e-3)
    sides = {"eager": F.gelu, "mine": F.gelu}
    assert race(sides, calls=calls).forecast.gain is not None
    monkeypatch.setattr(cold, "cold_seconds", lambda *_: (160e-6, 230e-6))
    table = race(sides, calls=calls)
    # The run's 100 µs lie halfway from warm to cold, where the challenger takes 130.
    assert table.forecast.gain == pytest.approx(1 / 1.03)
    assert "only roughly" in repr(table)


def test_a_wrong_kernel_is_promised_no_gain(untimed):
    model, x = two_widths()
    calls = fused.record_calls(lambda: model(x), Norm)
    table = race(Norm, lambda x, weight: rms(x, weight) * (1 + (len(weight) == 8)), calls=calls)
    assert table.forecast.gain is None
    assert "×" not in next(line for line in repr(table).splitlines() if line.startswith("total"))
    assert "would be" not in repr(table)
