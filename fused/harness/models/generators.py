"""The sides of a race at greedy generation. None of them stops at the end of a text."""

import copy
import importlib
import tempfile
import time
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fused.benchmarks.case import UnavailableError
from fused.benchmarks.peers import require


class Generator(Protocol):
    def stamps(self, prompt: Tensor, tokens: int) -> list[float]:
        """Generate, and say when each new token came."""

    def logits(self, prompt: Tensor, text: Tensor) -> Tensor:
        """(tokens, vocabulary): its prediction of each token of a text after one prompt."""


def twin_of(model: Any, dtype: torch.dtype = torch.float32) -> Any:
    """A copy that shares the weights, or has them in another type. Buffers stay as they load."""
    weights = {
        id(weight): weight if weight.dtype == dtype else torch.nn.Parameter(weight.to(dtype))
        for weight in model.parameters()
    }
    return copy.deepcopy(model, weights)


class _Clock:
    """A streamer. Its first item is the prompt."""

    def __init__(self) -> None:
        self.stamps: list[float] = []

    def put(self, _: Tensor) -> None:
        self.stamps.append(time.perf_counter())

    def end(self) -> None:
        """Nothing is held back."""


class InTransformers:
    """`model.generate`."""

    def __init__(self, model: Any) -> None:
        self.model = model
        defaults = importlib.import_module("transformers").GenerationConfig
        start = model.generation_config.decoder_start_token_id
        model.generation_config = defaults(decoder_start_token_id=start, use_cache=True)

    def generate(self, prompt: Tensor, tokens: int, **options: Any) -> Any:
        options |= {"attention_mask": torch.ones_like(prompt), "max_new_tokens": tokens}
        with torch.inference_mode():
            return self.model.generate(prompt, **options)

    def stamps(self, prompt: Tensor, tokens: int) -> list[float]:
        clock = _Clock()
        self.generate(prompt, tokens, streamer=clock)
        return clock.stamps[1:]

    def logits(self, prompt: Tensor, text: Tensor) -> Tensor:
        """A token at a time, as it generates."""
        following = iter(text)

        def force(_: Tensor, scores: Tensor) -> Tensor:
            return F.one_hot(next(following), scores.shape[-1])[None].to(scores)

        options = {"output_logits": True, "return_dict_in_generate": True}
        return torch.cat(
            self.generate(prompt, len(text), logits_processor=[force], **options).logits
        )


class Eager(InTransformers):
    def logits(self, prompt: Tensor, text: Tensor) -> Tensor:
        """In one call."""
        if self.model.config.is_encoder_decoder:
            start = text.new_tensor([self.model.generation_config.decoder_start_token_id])
            inputs = {"input_ids": prompt, "decoder_input_ids": torch.cat([start, text[:-1]])[None]}
        else:
            inputs = {"input_ids": torch.cat([prompt[0], text[:-1]])[None]}
        with torch.inference_mode():
            return self.model(**inputs, use_cache=False).logits[0, -len(text) :]  # type: ignore[no-any-return]


class Compiled(InTransformers):
    """transformers' own way: a static cache, and a graph for the steps after the prompt.

    It is not frozen, which would freeze the cache of the first text too.
    """

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        options = importlib.import_module("transformers").CompileConfig(
            mode="default", dynamic=False
        )
        options._compile_all_devices = True  # It compiles only on accelerators otherwise.
        model.generation_config.update(cache_implementation="static", compile_config=options)


class Converted:
    """A model in CTranslate2's format, in a temporary folder."""

    def __init__(self, name: str, is_encoder_decoder: bool, tokenizer: Any) -> None:
        require("ctranslate2", "ctranslate2")
        if tokenizer is None:
            raise UnavailableError("it needs the model's tokenizer")
        self.is_encoder_decoder, self.spell = is_encoder_decoder, tokenizer.convert_ids_to_tokens
        self._folder = tempfile.TemporaryDirectory(prefix="fused-peers-")
        converter = importlib.import_module("ctranslate2.converters").TransformersConverter(name)
        self.path = converter.convert(self._folder.name, force=True)


class CTranslate2:
    def __init__(self, converted: Converted, compute_type: str) -> None:
        self._converted, library = converted, importlib.import_module("ctranslate2")
        kind = library.Translator if converted.is_encoder_decoder else library.Generator
        threads = torch.get_num_threads()
        self._model = kind(converted.path, compute_type=compute_type, intra_threads=threads)

    def _run(self, prompt: Tensor, tokens: int, **options: Any) -> Any:
        batch = [self._converted.spell(row) for row in prompt.tolist()]
        options |= {"beam_size": 1, "end_token": []}
        if self._converted.is_encoder_decoder:
            return self._model.translate_batch(
                batch, max_decoding_length=tokens, max_input_length=0, **options
            )
        return self._model.generate_batch(
            batch, max_length=tokens, include_prompt_in_result=False, **options
        )

    def stamps(self, prompt: Tensor, tokens: int) -> list[float]:
        stamps: dict[int, float] = {}
        self._run(
            prompt, tokens, callback=lambda new: stamps.update({new.step: time.perf_counter()})
        )
        return list(stamps.values())

    def logits(self, prompt: Tensor, text: Tensor) -> Tensor:
        if self._converted.is_encoder_decoder:
            prefix = [self._converted.spell(text.tolist())]
            (result,) = self._run(prompt, len(text), target_prefix=prefix, return_logits_vocab=True)
            return torch.stack([_tensor(row) for row in result.logits[0]])
        logits = self._model.forward_batch([torch.cat([prompt[0], text[:-1]]).tolist()])
        return _tensor(logits)[0, -len(text) :]


def _tensor(array: Any) -> Tensor:
    return torch.from_numpy(np.array(array))
