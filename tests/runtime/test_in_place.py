"""`optimize_`, and what it says of itself."""

import copy
import inspect
import pickle
import threading

import pytest
import torch
from torch import nn, randn

import fused
from fused.runtime import FallbackWarning, in_place, usage
from tests.runtime.support import assert_like, transformer

pytestmark = pytest.mark.filterwarnings("error::fused.runtime.FallbackWarning")


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x, shift=None, twice=False):
        y = self.down(self.up(x).relu())
        return (y if shift is None else y + shift) * (2 if twice else 1)

    def encode(self, x):
        return self(x).mean(0)


def pair(build=Block):
    model = build().eval()
    return copy.deepcopy(model), fused.optimize_(model)


def test_the_model_stays_itself_and_its_methods_are_served():
    model, x = Block().eval(), randn(3, 8)
    twin = copy.deepcopy(model)
    assert fused.optimize_(fused.optimize_(model)) is model
    assert_like(model.encode(x), twin.encode(x))
    assert (type(model), model.state_dict().keys()) == (Block, twin.state_dict().keys())
    assert inspect.signature(model.forward) == inspect.signature(twin.forward)
    assert (usage(model).served, usage(model).fallbacks) == (1, 0)
    assert fused.deoptimize_(model) is model
    assert vars(model).keys() == vars(twin).keys()


def test_each_way_of_calling_has_a_capture_on_one_set_of_packed_weights():
    (twin, model), x = pair(), randn(3, 8)
    model(x)
    packed = usage(model).held.packed_weights
    for args, kwargs in 2 * [
        ((x[0],), {}),
        ((x, x[0]), {}),
        ((x,), {"twice": True}),
        ((x,), {"twice": False}),
    ]:
        assert_like(model(*args, **kwargs), twin(*args, **kwargs))
    assert (usage(model).captures, usage(model).fallbacks) == (5, 0)
    assert usage(model).held.packed_weights == packed > 0
    for module in (model, twin):
        module.up.weight[3, 5] = 9
    assert_like((model(x), model(x[0])), (twin(x), twin(x[0])))


def test_the_number_of_ways_is_bounded(monkeypatch):
    monkeypatch.setattr(in_place, "MAX_FORMS", 1)
    (twin, model), x = pair(), randn(3, 8)
    assert_like((model(x), model(x[0])), (twin(x), twin(x[0])))
    assert usage(model).modules[0].fallbacks == {
        "the module has been called in more than 1 ways": 1
    }


def test_gradients_autocast_and_tracers_get_the_model_s_own_code():
    (twin, model), x = pair(), randn(3, 8)
    with torch.enable_grad():
        for module in (model, twin):
            module(x).sum().backward()
    assert_like(model.up.weight.grad, twin.up.weight.grad)
    with torch.autocast("cpu"):
        assert_like(model(x), twin(x))
    assert_like(torch.vmap(model)(x), twin(x))
    assert_like(torch.export.export(model, (x,)).module()(x), twin(x))
    assert usage(model).captures == 0
    assert "the call records gradients" in repr(usage(model))
    assert "<table" in usage(model)._repr_html_()


def test_hooks_on_the_model_run_once_and_changes_are_followed():
    (twin, model), x = pair(), randn(3, 8)
    model(x)
    for module in (model, twin):
        module.register_forward_hook(lambda _, __, y: y + 1)
        module.up.register_forward_hook(lambda _, __, y: -y)
    assert_like(model(x), twin(x))


class Untraceable(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        return self.blocks[0](x) if x.sum() > 0 else self.blocks[1](x)


def test_the_parts_around_code_that_cannot_be_captured_are_served():
    twin, model = pair(Untraceable)
    for x in (torch.ones(2, 8), -torch.ones(3, 8)):
        assert_like(model(x), twin(x))
    root, *parts = usage(model).modules
    assert [(part.module, part.served) for part in parts] == [("blocks.0", 1), ("blocks.1", 1)]
    assert "test_in_place.py" in next(iter(root.passed_on))
    assert not list(in_place.fast_forwards(fused.deoptimize_(model)))


def test_a_model_with_no_part_to_serve_says_why():
    model = nn.Identity()
    model.forward = lambda x: x if x.sum() > 0 else -x
    with pytest.warns(FallbackWarning, match="depends on a tensor's values"):
        assert_like(fused.optimize_(model)(-torch.ones(2)), torch.ones(2))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_optimised_on_its_own_weights(duplicate):
    (twin, model), x = pair(), randn(3, 8)
    model(x)
    other = duplicate(model)
    model.down.bias += 1
    assert_like(other(x), twin(x))
    assert usage(other).served == 1


def test_sizes_that_one_capture_cannot_serve_get_their_own():
    twin, model = pair(lambda: nn.LSTM(4, 4))
    for length in (2, 3, 2):
        x = randn(length, 2, 4)
        assert_like(model(x), twin(x))
    assert usage(model).fallbacks == 0


def test_generate_and_save_pretrained_still_work(tmp_path):
    model, inputs = transformer("gpt2", use_cache=True, num_hidden_layers=1)
    given = inputs(1, 5) | {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    expected = model.generate(**given)
    assert torch.equal(fused.optimize_(model).generate(**given), expected)
    assert usage(model).served
    model.save_pretrained(tmp_path)
    assert torch.equal(type(model).from_pretrained(tmp_path).generate(**given), expected)


def test_wrong_uses_name_the_way_out():
    with pytest.raises(fused.UsageError, match=r"give its \.model"):
        fused.optimize_(print)
    with pytest.raises(fused.UsageError, match="expected a module"):
        usage(Block())
    with pytest.raises(AttributeError, match=r"fused\.optimize_"):
        fused.optimize(Block().eval(), randn(3, 8)).encode(randn(3, 8))


def test_a_thread_that_calls_during_a_capture_waits_for_it(monkeypatch):
    (twin, model), x = pair(), randn(3, 8)
    model(x)
    export, answers = torch.export.export, []
    other = threading.Thread(target=lambda: answers.append(torch.no_grad()(lambda: model(x))()))

    def slow_export(module, *args, **kwargs):
        def meanwhile(*_):
            other.start()
            other.join(0.2)
            assert other.is_alive()

        with module.register_forward_pre_hook(meanwhile):
            return export(module, *args, **kwargs)

    monkeypatch.setattr(torch.export, "export", slow_export)
    assert_like(model(x[0]), twin(x[0]))
    other.join()
    assert_like(answers, [twin(x)])
    assert (usage(model).captures, usage(model).fallbacks) == (2, 0)
    assert "__call__" not in vars(Block)
