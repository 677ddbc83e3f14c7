"""Whole models through `fused.optimize`. The pretrained ones download their weights."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

import fused
from fused.errors import UsageError

from ..case import EAGER, FUSED, Builder, Case, Implementation, Mode, PreparedCase, UnavailableError
from ..inputs import rotated
from ..model_peers import ModelPeers, in_torch, tensors_of

_TEXT = ((1, 16), (1, 128), (8, 128))
PRETRAINED = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", _TEXT),
    "bert": ("google-bert/bert-base-uncased", _TEXT),
    "distilgpt2": ("distilbert/distilgpt2", _TEXT),
    "vit": ("google/vit-base-patch16-224", ((1, 3, 224, 224), (4, 3, 224, 224))),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", _TEXT),
}

# transformers' classes, in their default configurations and with random weights.
CONVOLUTIONAL = {"mobilenet_v2": "MobileNetV2", "convnext": "ConvNext"}


class DeepAndWide(nn.Module):
    """The small ranking model on which PyTorch's Static Runtime was first measured."""

    EMBEDDING, FEATURES = 32, 50

    def __init__(self) -> None:
        super().__init__()
        self.shift = nn.Parameter(torch.randn(1, self.FEATURES))
        self.scale = nn.Parameter(torch.randn(1, self.FEATURES))
        self.weight = nn.Parameter(torch.randn(1, self.FEATURES + 1) / self.FEATURES)
        self.bias = nn.Parameter(torch.randn(1))

    def forward(self, advert: Tensor, user: Tensor, wide: Tensor) -> Tensor:
        normalised = torch.clamp((wide + self.shift) * self.scale, -10.0, 10.0)
        affinity = torch.bmm(advert, user.transpose(1, 2)).flatten(1)
        features = torch.cat([affinity, normalised], 1)
        return torch.sigmoid(torch.addmm(self.bias, features, self.weight.t()))

    @classmethod
    def example(cls, batch: int) -> tuple[Tensor, ...]:
        return *torch.randn(2, batch, 1, cls.EMBEDDING).unbind(), torch.randn(batch, cls.FEATURES)


def _runtime() -> Any:
    if not hasattr(fused, "optimize"):
        raise UnavailableError("this version of fused has no optimize")
    return importlib.import_module("fused.runtime")


def _optimized(model: Any, args: Any, kwargs: Any, **options: bool) -> Implementation:
    fast = _runtime().Optimized(model, args, kwargs, **options)
    return replace(in_torch(fast, args, kwargs), held_bytes=lambda: fast.held_memory().total)


def _contest(model: Any, args: Any, kwargs: Any, peers: ModelPeers) -> PreparedCase:
    def expected() -> list[Tensor]:
        with torch.no_grad():
            return tensors_of(model(*args, **kwargs))

    weights = model.parameters() if isinstance(model, nn.Module) else ()
    return PreparedCase(
        {
            EAGER: partial(in_torch, model, args, kwargs),
            FUSED: partial(_optimized, model, args, kwargs),
        },
        expected,
        bytes_moved=sum(weight.nbytes for weight in weights),
        flops=0,
        peers=peers.builders(args, kwargs),
        is_model=True,
        arguments=tuple(tensors_of((args, kwargs))),
    )


def _deep_and_wide(case: Case, device: torch.device) -> PreparedCase:
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model, inputs = DeepAndWide().eval().to(device), DeepAndWide.example(case.shape[0])
    args = tuple(tensor.to(device) for tensor in inputs)
    return _contest(model, args, {}, ModelPeers(model, args, {}))


def _small_encoder(case: Case, device: torch.device) -> PreparedCase:
    """Random weights, so that the ablation can be seen without a download."""
    width = case.shape[-1]
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, activation="gelu", batch_first=True)
        model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval().to(device)
        args = (torch.randn(case.shape).to(device),)
    return _contest(model, args, {}, ModelPeers(model, args, {}))


def installed_transformers() -> Any:
    try:
        return importlib.import_module("transformers")
    except ImportError:
        raise UnavailableError("transformers is not installed") from None


def _codec(case: Case, device: torch.device) -> PreparedCase:
    """Descript's audio codec for 16 kHz, from samples to codes and back, with random weights."""
    transformers = installed_transformers()
    ratios = {"downsampling_ratios": [2, 4, 5, 8], "n_codebooks": 12, "sampling_rate": 16_000}
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        model, audio = (
            transformers.DacModel(transformers.DacConfig(**ratios)),
            torch.randn(case.shape),
        )
        for name, weight in model.named_parameters():
            if name.endswith("alpha"):  # They start as ones, which a compiler could fold away.
                weight.uniform_(0.5, 1.5)
    model, args = model.eval().to(device), (audio.to(device),)
    prepared = _contest(model, args, {}, ModelPeers(model, args, {}))
    return replace(prepared, peers={"torch.compile": prepared.peers["torch.compile"]})


def _convolutional(kind: str, case: Case, device: torch.device) -> PreparedCase:
    model_class = getattr(installed_transformers(), f"{kind}ForImageClassification")
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        model, images = (
            model_class(model_class.config_class(num_labels=1000)),
            torch.randn(case.shape),
        )
        # With batch norms that have seen no data, activations would shrink to nothing.
        for norm in model.modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.momentum = 1.0
        model.train()(images)
    model, args = model.eval().to(device), (images.to(device),)
    return _contest(model, args, {}, ModelPeers(model, args, {}))


def _load(name: str, inputs: Sequence[str]) -> Any:
    return importlib.import_module("fused.graph.loading").load(name, inputs)


@lru_cache(maxsize=1)
def _pretrained_peers(name: str) -> ModelPeers:
    example = _load(name, ())
    return ModelPeers(example.model, example.args, example.kwargs)


def _pretrained(name: str, case: Case, device: torch.device) -> PreparedCase:
    try:
        example = _load(name, [case.size])
    except UsageError as error:
        raise UnavailableError(str(error).partition("\n")[0]) from None
    kwargs = {key: tensor.to(device) for key, tensor in example.kwargs.items()}
    prepared = _contest(example.model.to(device), (), kwargs, _pretrained_peers(name))
    return replace(prepared, new_values=partial(rotated, *prepared.arguments))


def _ablation(
    prepare: Callable[..., PreparedCase], case: Case, device: torch.device
) -> PreparedCase:
    """The stages on the way to `optimize`, and no peers."""
    prepared = prepare(case, device)
    call: Any = prepared.implementations[EAGER]().call
    example = call.func, call.args, call.keywords
    stages: dict[str, Builder] = {
        "fusion": lambda: in_torch(fused.fuse(*example), *example[1:]),
        "fusion + packing": partial(_optimized, *example, arena=False),
    }
    implementations = {**prepared.implementations, **stages}
    return replace(prepared, implementations=implementations, peers={}, stages=tuple(stages))


def users_case(name: str, inputs: Sequence[str]) -> Case:
    """The case for `fused bench --model`."""
    example = _load(name, inputs)
    model, args, kwargs = example.model, example.args, example.kwargs
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    first = next(iter(tensors_of((args, kwargs))), torch.empty(()))
    with torch.no_grad():
        kinds = [t.dtype for t in tensors_of(model(*args, **kwargs)) if t.is_floating_point()]
    prepared = _contest(model, args, kwargs, ModelPeers(model, args, kwargs))
    dtype = str(kinds[0] if kinds else torch.float32).removeprefix("torch.")
    return Case(name, tuple(first.shape), dtype, Mode.FORWARD, frozenset(), lambda *_: prepared)


def _case(workload: str, shape: Sequence[int], group: str, prepare: Any) -> Case:
    return Case(workload, tuple(shape), "float32", Mode.FORWARD, frozenset({group}), prepare)


_DEEP_AND_WIDE = _case("deep_and_wide", (1, DeepAndWide.FEATURES), "models", _deep_and_wide)
_SMALL_ENCODER = _case("small_encoder", (1, 32, 256), "history", _small_encoder)
_MODELS = [
    _DEEP_AND_WIDE,
    *(
        _case(key, shape, "models", partial(_pretrained, name))
        for key, (name, shapes) in PRETRAINED.items()
        for shape in shapes
    ),
    *(
        _case(key, (batch, 3, 224, 224), "models", partial(_convolutional, kind))
        for key, kind in CONVOLUTIONAL.items()
        for batch in (1, 4)
    ),
]
CASES = [
    *_MODELS,
    replace(_DEEP_AND_WIDE, groups=frozenset({"history"})),
    _SMALL_ENCODER,
    *(_case("dac", (1, 1, samples), "codec", _codec) for samples in (3200, 16_000)),
    *(
        _case(f"{case.workload}_stages", case.shape, "ablation", partial(_ablation, case.prepare))
        for case in (*_MODELS, _SMALL_ENCODER)
        if case.shape[0] == 1
    ),
]
