"""Where one captured graph is not the whole model: Python state, hooks, modes, sizes, aliases.

A story is a function of `speed_up(model, args, kwargs)` that returns what a user would observe. It
is run once with the plain model and once through the product, and the two must agree. A
`FusedError`, or a warning with the story's word in it, is honest too, and counts as "told".
"""

import importlib.util
import tempfile
import warnings
from pathlib import Path

import torch
from torch import nn, randn
from torch.utils.checkpoint import checkpoint

import fused

STORIES = {}


def story(word, ways=("fuse", "optimize")):
    def register(function):
        STORIES[function.__name__] = function, word, ways
        return function

    return register


def mlp(*more):
    return nn.Sequential(nn.Linear(8, 32), nn.GELU(), *more, nn.Linear(32, 8))


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.adapter, self.enabled = mlp(), mlp(), True

    def forward(self, x):
        return self.base(x) + self.adapter(x) if self.enabled else self.base(x)


@story("enabled")
def adapter_switched_off(speed_up):
    model, x = Adapted().eval(), randn(4, 8)
    fast = speed_up(model, (x,))
    first = fast(x)
    model.enabled = False
    return first, fast(x)


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.positions, self.offset = mlp(), nn.Parameter(randn(64, 8)), 0

    def forward(self, x):
        start, self.offset = self.offset, self.offset + len(x)
        return self.layers(x + self.positions[start : self.offset])


@story("offset")
def position_kept_in_an_attribute(speed_up):
    x = randn(4, 8)
    fast = speed_up(Streaming().eval(), (x,))
    return [fast(x) for _ in range(3)]


@story("eval")
def eval_after_capture(speed_up):
    model, x = mlp(nn.Dropout(0.5)), randn(4, 8)
    fast = speed_up(model, (x,))
    model.eval()
    return fast(x)


@story("hook")
def hook_that_records(speed_up):
    model, x, seen = mlp().eval(), randn(4, 8), {}
    model[1].register_forward_hook(lambda _, __, out: seen.update(hidden=out))
    speed_up(model, (randn(4, 8),))(x)
    return seen["hidden"].tolist()


@story("hook")
def hook_added_later(speed_up):
    model, x = mlp().eval(), randn(4, 8)
    fast = speed_up(model, (x,))
    model[0].register_forward_hook(lambda _, __, out: out * 2)
    return fast(x)


@story("cache")
def key_value_cache_passed_in(speed_up):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2, initializer_range=0.3)
    model = GPT2LMHeadModel(config).eval()

    def step(token, cache):
        return {"input_ids": torch.tensor([[token]]), "past_key_values": cache}

    example, cache = (model(torch.tensor([[1, 2, 3, 4, 5]])).past_key_values for _ in range(2))
    fast = speed_up(model, (), step(6, example))
    return [fast(**step(token, cache)).logits for token in (6, 7, 8)]


@story("padding")
def encoder_with_padding(speed_up):
    """Without gradients, eager's own fast path gives zeros at the padding."""
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1).eval()
    x, mask = randn(2, 6, 16), {"src_key_padding_mask": torch.arange(6) >= torch.tensor([[6], [3]])}
    return speed_up(model, (x,), mask)(x, **mask)


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, x):
        return checkpoint(self.layers, x, use_reentrant=False)


@story("checkpoint", ways=["fuse"])
def activation_checkpointing(speed_up):
    saved, x = [], randn(256, 8, requires_grad=True)
    with torch.enable_grad():
        fast = speed_up(Checkpointed(), (x,))
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            fast(x)
    return sum(tensor.nbytes for tensor in saved) <= 2 * x.nbytes


class Branching(nn.Module):
    def forward(self, x, scale):
        return (x + 1 if x.shape[0] > 4 else x - 1) * scale


@story("original model")
def called_from_a_folder_named_after_torchao(speed_up):
    """torch leaves out an exported module's guards if such a name is anywhere on the stack."""
    with tempfile.TemporaryDirectory(prefix="torchao_") as folder:
        path = Path(folder) / "caller.py"
        path.write_text("def call(function, *args): return function(*args)")
        spec = importlib.util.spec_from_file_location("caller", path)
        spec.loader.exec_module(caller := importlib.util.module_from_spec(spec))
        fast = caller.call(speed_up, Branching(), (randn(8, 3), 2))
    return fast(randn(2, 3), 2), fast(randn(8, 3), 5)


@story("replaced")
def head_replaced(speed_up):
    model, x = nn.Sequential(mlp(), nn.Identity()).eval(), randn(4, 8)
    fast = speed_up(model, (x,))
    model[1] = nn.Linear(8, 2).eval()
    return fast(x)


@story("weight")
def weights_assigned(speed_up):
    model, other, x = mlp().eval(), mlp(), randn(4, 8)
    fast = speed_up(model, (x,))
    model.load_state_dict(other.state_dict(), assign=True)
    return fast(x)


@story("weight")
def weight_transposed_at_its_address(speed_up):
    model, x = nn.Linear(8, 8).eval(), randn(4, 8)
    fast = speed_up(model, (x,))
    model.weight.data = model.weight.data.t()
    return fast(x)


class ViewedBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(2, 4))
        self.register_buffer("keys", self.cache[0])

    def forward(self, x):
        self.keys.add_(x.mean(0))
        return x + self.cache.sum(0)


@story("buffer")
def buffer_written_through_a_view(speed_up):
    x = randn(3, 4)
    return speed_up(ViewedBuffer().eval(), (x,))(x)


@story("original model")
def squeeze_in_the_example(speed_up):
    def mean_of_samples(x):
        wave = x.squeeze(1)
        return wave.sum(1) / wave.shape[1]

    x = randn(3, 1, 4)
    return speed_up(mean_of_samples, (x,))(x)


@story("original model")
def squeeze_at_a_later_batch_of_one(speed_up):
    return speed_up(lambda x: x.squeeze().pow(2).mean(-2), (randn(3, 5, 5),))(randn(1, 5, 5))


@story("original model")
def branch_on_an_empty_batch(speed_up):
    return speed_up(lambda x: x.mean() if x.numel() else x.new_zeros(()), (randn(3, 4),))(
        randn(0, 4)
    )


@story("original model")
def write_to_a_contiguous_copy(speed_up):
    x = torch.ones(4, 3).t()
    return speed_up(lambda x: x.contiguous().mul_(2), (randn(3, 4),))(x), x


@story("original model")
def one_tensor_passed_twice(speed_up):
    x = randn(3, 4)
    return speed_up(lambda x, y: x * 2 if x is y else x - y, (x, x))(x, x)


def judge(name, way):
    """Returns "same", "told" or "WRONG"."""
    function, word, _ = STORIES[name]

    def observe(speed_up):
        torch.manual_seed(0)
        with torch.no_grad():
            return function(speed_up)

    expected = observe(lambda model, *_: model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            torch.testing.assert_close(observe(getattr(fused, way)), expected, atol=1e-4, rtol=1e-4)
        except fused.FusedError:
            return "told"
        except Exception:
            ours = [w for w in caught if w.category.__module__.startswith("fused")]
            return "told" if any(word in str(w.message) for w in ours) else "WRONG"
    return "same"
