"""`generate` after `optimize_`, against the same model without it."""

import copy
import gc
import pickle
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import fused
from fused.runtime import usage, warm_up
from fused.runtime.generation import cached_call, shelves
from tests.runtime.support import assert_like, served, served_in

transformers = pytest.importorskip("transformers")
pytestmark = [
    pytest.mark.usefixtures("without_gradients"),
    pytest.mark.filterwarnings(
        "error::fused.runtime.FallbackWarning", "ignore:`past_key_values` is deprecated"
    ),
]

_DECODER = {
    **{"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 1, "vocab_size": 99},
    **{"num_attention_heads": 4, "initializer_range": 0.2, "bos_token_id": 1},
}
_GROUPED = _DECODER | {"num_key_value_heads": 2}
_PAIR = {"d_model": 48, "vocab_size": 99, "decoder_start_token_id": 1}
_BART = _PAIR | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 4, "ffn_dim": 80}.items()
}
CONFIGS = {
    "llama": _GROUPED,
    "gpt2": _DECODER | {"num_hidden_layers": 2},
    "mistral": _GROUPED | {"sliding_window": 9},
    "gemma2": _GROUPED | {"sliding_window": 9, "head_dim": 12, "num_hidden_layers": 2},
    "gpt_neox": _DECODER,
    "lfm2": _GROUPED | {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "t5": _PAIR | {"d_kv": 12, "d_ff": 80, "num_layers": 1, "num_heads": 4},
    "bart": _BART | {"init_std": 0.2, "forced_eos_token_id": None},
}


def build(kind, **changes):
    torch.manual_seed(0)
    settings = CONFIGS[kind] | {"eos_token_id": None, "pad_token_id": 0} | changes
    config = transformers.AutoConfig.for_model(kind, **settings)
    auto = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    return getattr(transformers, auto).from_config(config).eval()


def pair(kind, **changes):
    model = build(kind, **changes)
    return copy.deepcopy(model), fused.optimize_(model)


@pytest.fixture(scope="module")
def llama():
    """Shared, since each capture takes a second or two."""
    models = pair("llama")
    with torch.no_grad():
        for _ in range(2):
            step(models[1], filled(models[1]))
            warm_up(models[1])
    return models


def prompts(batch, length):
    """All but the first are padded on the left."""
    mask = torch.arange(length) >= torch.arange(batch)[:, None]
    return {"input_ids": torch.randint(3, 99, (batch, length)), "attention_mask": mask.long()}


def generate(model, inputs, tokens=6, **options):
    options |= {"return_dict_in_generate": True, "output_logits": True}
    return model.generate(**inputs, max_new_tokens=tokens, **options)


def rows_of(cache):
    return [x for layer in cache for x in layer if x is not None and x.ndim == 4]


def cache_of(result):
    return next(x for x in result.values() if isinstance(x, transformers.Cache))


def check(models, inputs, tokens=6, **options):
    results = []
    for _ in range(2):
        generate(models[1], inputs, min(tokens, 12), **options)
        warm_up(models[1])
    for model in models:
        torch.manual_seed(1)
        results.append(generate(model, inputs, tokens, **options))
    wanted, got = results
    assert torch.equal(got.sequences, wanted.sequences)
    assert_like((got.logits, rows_of(cache_of(got))), (wanted.logits, rows_of(cache_of(wanted))))
    assert cache_of(got).get_seq_length() == cache_of(wanted).get_seq_length()
    return results


def step(model, cache, token=5):
    return model(input_ids=torch.tensor([[token]]), past_key_values=cache).logits


def filled(model):
    """The cache of one prompt."""
    return cache_of(generate(model, {"input_ids": torch.arange(3, 9)[None]}, 2))


def test_no_token_makes_a_plan_and_the_cache_outgrows_its_first_room(llama):
    check(llama, inputs := prompts(1, 5), 80)
    warm_up(llama[1])  # It is recorded again where sizes happen to be equal.
    before = usage(llama[1]).modules[0]
    assert_like(*(generate(model, inputs, 80).logits for model in llama))
    after = usage(llama[1]).modules[0]
    assert (after.served - before.served, after.shapes) == (80, before.shapes)
    assert (after.fallbacks, after.passed_on) == ({}, {})


@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"num_beams": 3}], ids=str)
def test_a_padded_batch(llama, options):
    check(llama, prompts(3, 7), **options)
    assert usage(llama[1]).fallbacks == 0


def test_a_streamer_and_a_stopping_criterion(llama):
    class Streamer(list):
        put, end = list.append, list.reverse

    inputs, streamed = prompts(1, 5), [Streamer(), Streamer()]
    for model, streamer in zip(llama, streamed, strict=True):
        stop = [lambda ids, *_, **__: torch.tensor([ids.shape[1] == 8])]
        generate(model, inputs, 20, streamer=streamer, stopping_criteria=stop)
    assert len(streamed[1]) == 4
    assert_like(*map(list, streamed))


def test_a_step_copies_no_row_and_changes_none_that_was_handed_out(llama):
    cache = filled(llama[1])
    before = rows_of(cache)
    kept = copy.deepcopy(before)
    step(llama[1], cache)
    assert [x.data_ptr() for x in rows_of(cache)] == [x.data_ptr() for x in before]
    cache.crop(-3)
    step(llama[1], cache, 7)
    assert_like(before, kept, 0)


def _write(cache):
    cache.layers[0].values[:, :, 2] += 1


def _slice_data(cache):
    for x in rows_of(cache):
        x.data = x.data[:, :, :4]


@pytest.mark.parametrize(
    "change",
    [
        *(lambda cache: cache.crop(-2), _write, _slice_data),
        pytest.param(lambda cache: cache.reset(), marks=pytest.mark.exhaustive),
    ],
)
def test_what_the_caller_does_to_a_cache_counts(llama, change):
    results = []
    for model in llama:
        cache = filled(model)
        step(model, cache)
        change(cache)
        results.append([step(model, cache), step(model, cache, 9), rows_of(cache)])
    assert_like(*results)


def _sharing_tensors(cache):
    other = copy.copy(cache)
    other.layers = list(map(copy.copy, cache.layers))
    return other


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, _sharing_tensors, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copies_of_a_cache_go_their_own_ways_and_eager_can_use_them(llama, duplicate):
    results = []
    for model in llama:
        first = filled(model)
        second = duplicate(first)
        logits = [step(model, first, 4), step(model, second, 8), step(llama[0], first)]
        results.append([*logits, step(model, first), rows_of(first), rows_of(second)])
    assert_like(*results)


def test_a_step_that_fails_leaves_the_cache_as_it_was(llama):
    eager, model = llama
    cache = filled(model)
    step(model, cache)
    twin = copy.deepcopy(cache)
    with pytest.raises(IndexError):
        step(model, cache, 1000)
    assert_like(step(model, cache), step(eager, twin))


def test_a_cache_s_memory_ends_with_it(llama):
    cache = filled(llama[1])
    stock = weakref.ref(cached_call._STOCKS[cache])
    del cache
    gc.collect()
    assert stock() is None


def test_threads_get_their_own_answers(llama):
    inputs = [prompts(1, length) for length in (4, 9, 6, 5)]
    wanted = [check(llama, each, 20)[0].logits for each in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert_like(list(pool.map(lambda x: generate(llama[1], x, 20).logits, inputs)), wanted)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore::fused.runtime.FallbackWarning")
@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_threads_that_start_while_another_captures(kind):
    eager, model = pair(kind)
    inputs = [prompts(batch, 5) for batch in (1, 1, 1, 2, 1, 1)]
    wanted = [generate(eager, each, 30).logits for each in inputs]

    def late(delay, given):
        time.sleep(delay)
        return generate(model, given, 30).logits

    with ThreadPoolExecutor(len(inputs)) as pool:
        assert_like(list(pool.map(late, (0, 0, 0.01, 0.5, 1.5, 3), inputs)), wanted)
    assert_like(served_in(model, lambda m: generate(m, inputs[0], 30)).logits, wanted[0])


def test_a_change_of_weights_between_steps_is_followed(llama):
    results = []
    for model in llama:
        cache = filled(model)
        step(model, cache)
        model.model.layers[0].mlp.up_proj.weight[3, 5] += 1
        results.append(step(model, cache))
    assert_like(*results)


def test_a_cache_that_needs_gradients_gets_them():
    results = []
    for model in pair("llama"):
        prefix = torch.ones(1, 2, 3, 12, requires_grad=True)
        with torch.enable_grad():
            cache = transformers.DynamicCache([(prefix, prefix)])
            step(model.requires_grad_(False), cache).square().sum().backward()
        results.append(prefix.grad)
    assert_like(*results)


def test_another_kind_of_cache_is_passed_on():
    models = pair("llama")
    inputs = prompts(1, 5)
    call = partial(generate, inputs=inputs, tokens=3, cache_implementation="static")
    assert_like(served_in(models[1], call).logits, call(models[0]).logits)
    assert usage(models[1]).modules[0].passed_on == {"the cache is or holds a StaticCache": 6}


@pytest.mark.parametrize("way", ["optimize_", "optimize"])
def test_a_cache_that_the_model_makes_keeps_its_window_and_its_count(way):
    eager, prompt = build("mistral"), prompts(1, 14)["input_ids"]
    model = copy.deepcopy(eager)
    model = fused.optimize_(model) if way == "optimize_" else fused.optimize(model, prompt[:, :5])
    caches = served(model, prompt).past_key_values, eager(prompt).past_key_values
    assert [cache.get_seq_length() for cache in caches] == [14, 14]
    assert_like(*(step(eager, cache) for cache in caches))


def states_of(cache):
    layer = cache.layers[0]
    return [layer.conv_states[0], layer.cumulative_length_linear]


@pytest.mark.skipif(
    not hasattr(transformers.cache_utils, "LinearAttentionLayer"), reason="needs a newer one"
)
def test_a_convolution_s_state_is_written_in_place_and_only_by_a_step_that_succeeds():
    models, results = pair("lfm2"), []
    served_in(models[1], lambda model: step(model, filled(model)))
    for model in models:
        cache, other = filled(model), filled(model)
        held = states_of(cache)
        held[0] += 1
        with pytest.raises(IndexError):
            step(model, cache, 1000)
        logits = [step(model, cache), step(models[0], cache, 7), step(model, cache, 9)]
        results.append([logits, held, states_of(cache), states_of(other), cache.layers[1].keys])
    assert_like(*results)
    assert [row.passed_on for row in usage(models[1]).modules] == [{}]


def test_fuse_leaves_such_a_cache_to_the_model():
    model, prompt = build("mistral"), prompts(1, 14)["input_ids"]
    with pytest.warns(fused.runtime.FallbackWarning, match="use_cache=False"):
        assert fused.fuse(model, prompt)(prompt).past_key_values.get_seq_length() == 14


class Tied(torch.nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.block = how, torch.nn.Sequential(torch.nn.Linear(4, 4))

    def forward(self, x, cache):
        keys, _ = cache.update(x, x, 0)
        return self.block(self.how(keys))


def usage_of_steps(how):
    eager, rows = Tied(how).eval(), torch.randn(6, 1, 2, 3, 4)
    results = []
    for model in (eager, fused.optimize_(copy.deepcopy(eager))):
        cache = transformers.DynamicCache([(rows[0], rows[0])])
        for x in rows:
            results.append(model(x, cache))
            if model is not eager:
                warm_up(model)
    assert_like(results[:6], results[6:])
    return usage(model).modules


def test_a_step_that_holds_for_one_length_is_not_captured_for_each(monkeypatch):
    monkeypatch.setattr(fused.graph.following.follower, "MAX_CAPTURES", 2)
    top, block = usage_of_steps(lambda keys: sum(keys[:, :, i] for i in range(keys.shape[2])))
    assert (top.captures, block.served) == (2, 3)
    assert "holds only if" in next(iter(top.passed_on))


def test_a_step_with_a_size_that_depends_on_the_data_is_served():
    (top,) = usage_of_steps(lambda keys: keys[keys[..., 0] > 0].sum(0))
    assert (top.captures, top.fallbacks, top.served + top.waiting) == (1, {}, 6)
    assert top.served >= 3


def test_a_shelf_keeps_the_last_rows_of_a_window():
    rows = torch.randn(2, 3, 2, 200, 4)
    shelf = shelves.Shelf(rows[:, :, :, :2])
    for end in range(3, 200):
        shelf = shelf.extended(rows[:, :, :, end - 1 : end], 5)
        wanted = rows[:, :, :, max(end - 5, 0) : end]
        assert torch.equal(torch.stack(shelf.tensors(), 1), wanted)
        assert torch.equal(shelf.whole[:, :, :, : shelf.length], wanted)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["t5", "gpt2", "mistral", "gemma2", "gpt_neox", "bart"])
def test_other_architectures(kind):
    models = pair(kind)
    check(models, prompts(2, 5), 12)
    check(models, prompts(3, 11), num_beams=2)
    found = usage(models[1])
    assert found.fallbacks == 0
    assert all(row.served and not row.passed_on for row in found.modules)
    assert len(found.modules) == 1 + models[1].config.is_encoder_decoder


@pytest.mark.exhaustive
def test_a_conversation_goes_on_from_its_cache(llama):
    results = []
    for model in llama:
        first = generate(model, {"input_ids": torch.arange(3, 9)[None]})
        more = torch.cat([first.sequences, torch.arange(20, 24)[None]], 1)
        results.append(generate(model, {"input_ids": more}, past_key_values=cache_of(first)).logits)
    assert_like(*results)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("error::fused.graph.CaptureWarning")
@pytest.mark.parametrize("weights", [None, "int8"])
def test_a_loaded_model_generates_without_tracing(weights, tmp_path):
    model, inputs = fused.optimize_(build("llama"), weights), prompts(1, 5)
    wanted = served_in(model, lambda m: generate(m, inputs)).logits
    fused.runtime.save(model, tmp_path / "model.pt")
    loaded = fused.runtime.load(tmp_path / "model.pt")
    assert_like(served_in(loaded, lambda m: generate(m, inputs)).logits, wanted)
    assert usage(loaded).captures == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_half_model_is_no_further_from_float32_than_eager_is(dtype):
    eager = build("llama").to(dtype)
    models = [copy.deepcopy(eager).float(), eager, fused.optimize_(copy.deepcopy(eager))]

    def steps(model):
        cache = transformers.DynamicCache(config=model.config)
        logits = torch.cat([step(model, cache, token) for token in range(3, 40)]).float()
        assert {x.dtype for x in rows_of(cache)} == {model.dtype}
        return logits

    steps(models[2]), warm_up(models[2])
    exact, eagers, ours = steps(models[0]), steps(models[1]), served_in(models[2], steps)
    assert (ours - exact).norm() < (eagers - exact).norm()
