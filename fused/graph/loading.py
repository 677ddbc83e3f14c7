"""Turns a command line's MODEL into a model and example inputs. Loading can run its code."""

import importlib
import inspect
import re
import runpy
import sys
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

import fused.ops  # noqa: F401  (A saved program may call torch.ops.fused.)
from fused.errors import UsageError, require_extra, summary
from fused.graph.tracing.capture import Model

MAX_INPUT_ELEMENTS = 2**28
_FORMS = "a .pt2 file, module:callable, file.py:callable, or a Hugging Face name or folder"
_TOKENS = (1, 128)


@dataclass(frozen=True)
class Example:
    model: Model
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)


def load(name: str, inputs: Sequence[str] = ()) -> Example:
    """`inputs` are shapes such as 8x128 or 8x128:int64, and replace the model's own examples."""
    tensors = tuple(map(_random_input, inputs))
    if name.endswith(".pt2"):
        if tensors:
            raise UsageError("a .pt2 file fixes its own inputs; leave out --input")
        return _saved_program(Path(name))
    if ":" in name and not Path(name).is_dir():
        example = _from_callable(name)
        example = replace(example, args=tensors) if tensors else example
        if not (example.args or example.kwargs):
            raise UsageError(
                f"{name} gives no example inputs; return (model, args), or add --input 8x128"
            )
        return example
    if Path(name).is_file() or name.endswith((".py", ".pt", ".pth", ".onnx")):
        raise UsageError(f"cannot load {name}; MODEL is {_FORMS}")
    return _hugging_face(name, tensors)


def _random_input(text: str) -> torch.Tensor:
    sizes, _, dtype_name = text.partition(":")
    dtype = getattr(torch, dtype_name or "float32", None)
    if not re.fullmatch(r"\d{1,9}(x\d{1,9}){0,7}", sizes) or not isinstance(dtype, torch.dtype):
        raise UsageError(f"an input is written like 8x128 or 8x128:int64, not {text!r}")
    shape = torch.Size(map(int, sizes.split("x")))
    if not 0 < torch.tensor(shape, dtype=torch.float64).prod() <= MAX_INPUT_ELEMENTS:
        raise UsageError(f"an input has from 1 to {MAX_INPUT_ELEMENTS} elements, unlike {text}")
    generator = torch.Generator().manual_seed(0)
    if dtype.is_floating_point:
        return torch.randn(shape, generator=generator).to(dtype)
    return torch.randint(2, shape, generator=generator).to(dtype)


def _saved_program(path: Path) -> Example:
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
    if not zipfile.is_zipfile(path):
        raise UsageError(f"{path} was not written by torch.export.save")
    try:
        program = torch.export.load(path)
    except Exception as error:
        raise UsageError(
            f"cannot load {path}: {summary(error)}\nSave it with torch.export.save under "
            "this version of torch, or name the model as module:callable."
        ) from error
    args, kwargs = program.example_inputs or ((), {})
    return Example(program, args, kwargs)


def _from_callable(name: str) -> Example:
    home, _, attribute = name.rpartition(":")
    is_file = home.endswith(".py")
    # As for `python file.py` and `python -m module`.
    sys.path.insert(0, str(Path(home).resolve().parent if is_file else Path.cwd()))
    try:
        names = runpy.run_path(home) if is_file else vars(importlib.import_module(home))
        if attribute not in names:
            raise UsageError(f"{home} has nothing called {attribute!r}")
        found = names[attribute]
        made = found if isinstance(found, torch.nn.Module) else found()
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"cannot load {name}: {summary(error)}") from error
    match made:
        case torch.nn.Module():
            return Example(made.eval())
        case (model, torch.Tensor() as x) if callable(model):
            return Example(model, (x,))
        case (model, tuple() | list() as args) if callable(model):
            return Example(model, tuple(args))
        case (model, tuple() | list() as args, dict() as kwargs) if callable(model):
            return Example(model, tuple(args), kwargs)
    raise UsageError(
        f"{name} must return a module, (model, args) or (model, args, kwargs), not {made!r:.80}"
    )


def load_generator(name: str) -> Any:
    """A Hugging Face model that generates text from text."""
    model = None if ":" in name or Path(name).is_file() else _pretrained(name)
    if model is None or not model.can_generate() or model.main_input_name != "input_ids":
        raise UsageError(f"{name} is no Hugging Face model that generates text from text")
    return model


def shape_of(text: str) -> tuple[int, ...]:
    return tuple(_random_input(text).shape)


def _pretrained(name: str) -> Any:
    require_extra("models", "transformers")
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        architecture = next(iter(config.architectures or ()), "")
        loader = getattr(transformers, architecture, transformers.AutoModel)
        model, found = loader.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:
        raise UsageError(
            f"cannot load {name} from Hugging Face: {summary(error)}\nMODEL is {_FORMS}."
        ) from error
    # A config may name a head that the checkpoint lacks, as sentence embedders' do.
    lacks_head = any(not key.startswith(model.base_model_prefix) for key in found["missing_keys"])
    return (model.base_model if lacks_head else model).eval()


def _hugging_face(name: str, tensors: tuple[torch.Tensor, ...]) -> Example:
    model = _pretrained(name)
    for part in model.modules():  # An encoder and a decoder may each have a copy of the config.
        if hasattr(getattr(part, "config", None), "use_cache"):
            part.config.use_cache = False
    return Example(model, (), _hugging_face_inputs(model, tensors))


def _hugging_face_inputs(model: Any, tensors: tuple[torch.Tensor, ...]) -> dict[str, Any]:
    config, main = model.config, model.main_input_name
    if len(tensors) > 1:
        raise UsageError(f"a Hugging Face model takes one --input, the shape of its {main}")
    generator = torch.Generator().manual_seed(0)
    if main == "input_ids":
        longest = getattr(config, "max_position_embeddings", None) or _TOKENS[1]
        shape = tensors[0].shape if tensors else (_TOKENS[0], min(_TOKENS[1], longest))
        ids = torch.randint(config.get_text_config().vocab_size, shape, generator=generator)
        inputs = {main: ids, "attention_mask": torch.ones_like(ids)}
    elif tensors:
        inputs = {main: tensors[0]}
    elif main == "pixel_values" and isinstance(size := getattr(config, "image_size", 224), int):
        channels = getattr(config, "num_channels", 3)
        inputs = {main: torch.randn(1, channels, size, size, generator=generator)}
    elif main == "input_features" and hasattr(config, "max_source_positions"):
        # The encoder's convolutions halve the frames.
        bins, frames = getattr(config, "num_mel_bins", 80), 2 * config.max_source_positions
        inputs = {main: torch.randn(1, bins, frames, generator=generator)}
    else:
        sample = "1x16000" if main == "input_values" else "1x100x80"
        raise UsageError(f"give the shape of this model's {main}, as in --input {sample}")
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        inputs["decoder_input_ids"] = torch.zeros(len(inputs[main]), 8, dtype=torch.int64)
    return inputs
