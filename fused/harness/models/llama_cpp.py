"""llama.cpp as a side of a race at generation, with its 8-bit weights, Q8_0."""

import ctypes
import importlib
import tempfile
import time
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fused.benchmarks.case import UnavailableError
from fused.benchmarks.peers import require

_CONTEXT, _Q8_BLOCK = 4096, 32


def _write_gguf(model: Any, path: Path) -> None:
    """Without a vocabulary, since the race deals in token numbers."""
    gguf, config = importlib.import_module("gguf"), model.config
    rope = getattr(config, "rope_parameters", None) or {}
    if config.model_type != "llama" or rope.get("rope_type") != "default":
        raise UnavailableError("only a Llama with plain rotary embeddings is converted for it")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    q8 = gguf.GGMLQuantizationType.Q8_0
    for name, parameter in model.named_parameters():
        weight = parameter.detach()
        if ".q_proj." in name or ".k_proj." in name:  # It rotates neighbours, not a head's halves.
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        own_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if weight.ndim == 2 and weight.shape[1] % _Q8_BLOCK == 0:
            writer.add_tensor(own_name, gguf.quantize(weight.numpy(), q8), raw_dtype=q8)
        else:
            writer.add_tensor(own_name, weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    def __init__(self, model: Any) -> None:
        require("llama-cpp", "llama_cpp", "gguf")
        self._api = api = importlib.import_module("llama_cpp")
        importlib.import_module("llama_cpp._logger").set_verbose(False)
        api.llama_backend_init()
        with tempfile.TemporaryDirectory(prefix="fused-peers-") as folder:
            _write_gguf(model, path := Path(folder) / "model.gguf")
            loaded = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        if not loaded:
            raise UnavailableError("it could not load the converted model")
        options = api.llama_context_default_params()
        options.n_ctx = options.n_batch = min(_CONTEXT, model.config.max_position_embeddings)
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        self._context = api.llama_init_from_model(loaded, options)
        self._longest, self._vocabulary = options.n_ctx, model.config.vocab_size
        weakref.finalize(self, _free, api, self._context, loaded)

    def _next_logits(self, tokens: list[int]) -> Any:
        held = (ctypes.c_int32 * len(tokens))(*tokens)
        if self._api.llama_decode(self._context, self._api.llama_batch_get_one(held, len(held))):
            raise UnavailableError("it could not decode these tokens")
        logits = self._api.llama_get_logits_ith(self._context, -1)
        return np.ctypeslib.as_array(logits, (self._vocabulary,))

    def _start(self, prompt: Tensor, tokens: int) -> Any:
        if len(prompt) > 1 or prompt.shape[1] + tokens > self._longest:
            raise UnavailableError(f"it is set up for one text of at most {self._longest} tokens")
        self._api.llama_memory_clear(self._api.llama_get_memory(self._context), False)
        return self._next_logits(prompt[0].tolist())

    def stamps(self, prompt: Tensor, tokens: int) -> list[float]:
        token, stamps = int(self._start(prompt, tokens).argmax()), [time.perf_counter()]
        while len(stamps) < tokens:
            token = int(self._next_logits([token]).argmax())
            stamps.append(time.perf_counter())
        return stamps

    def logits(self, prompt: Tensor, text: Tensor) -> Tensor:
        rows = [self._start(prompt, len(text)).copy()]
        rows += (self._next_logits([token]).copy() for token in text[:-1].tolist())
        return torch.from_numpy(np.stack(rows))


def _free(api: Any, context: Any, model: Any) -> None:
    api.llama_free(context)
    api.llama_model_free(model)
