"""Other engines' ways to run a whole model in int8, each the fastest that its makers document."""

import importlib
import logging
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .case import Builder, Implementation, UnavailableError
from .model_peers import ModelPeers, import_openvino, tensors_of
from .peers import own_threads, require


def _has_vnni() -> bool:
    """Without it their products saturate, unless the weights keep to 7 bits."""
    return any("vnni" in name and on for name, on in torch.cpu.get_capabilities().items())


class Int8Peers(ModelPeers):
    """`calibration` gives arguments like the example's, for the peer that fixes scales ahead."""

    def __init__(
        self, name: str, model: Any, example: tuple[Any, Any], calibration: Callable[[], Any]
    ) -> None:
        super().__init__(model, *example)
        self._name, self._calibration = name, calibration

    def at(self, inputs: Sequence[Tensor] | None) -> dict[str, Builder]:
        """Fixed to these inputs, or with None, for any that a call passes."""
        builders: dict[str, Builder] = {
            "ONNX Runtime int8": partial(self._onnx_runtime, inputs),
            "OpenVINO int8": partial(self._openvino, inputs),
        }
        if getattr(self._model, "main_input_name", None) == "input_ids":
            builders["CTranslate2 int8"] = partial(self._ctranslate2, inputs)
        return builders

    @cached_property
    def _onnx_file(self) -> Path:
        """Dynamic quantisation, with a scale for each channel."""
        import onnx
        from onnxruntime import quantization

        exact = self._export()
        model, path = onnx.load(exact), exact.with_name("int8.onnx")
        del model.graph.value_info[:]  # The quantiser infers shapes itself, and minds a difference.
        quantization.quantize_dynamic(
            model, path, ["MatMul"], per_channel=True, reduce_range=not _has_vnni()
        )
        return path

    @cached_property
    def _openvino_model(self) -> Any:
        """NNCF's static quantisation, with SmoothQuant for a transformer."""
        require("openvino", "nncf")
        import_openvino()
        nncf = importlib.import_module("nncf")
        nncf.set_log_level(logging.ERROR)
        samples = [[x.numpy() for x in tensors_of(each)] for each in self._calibration()]
        fix = nncf.OverflowFix.DISABLE if _has_vnni() else nncf.OverflowFix.ENABLE
        with warnings.catch_warnings(action="ignore"), redirect_stdout(sys.stderr):
            return nncf.quantize(
                self._converted(),
                nncf.Dataset(samples),
                subset_size=len(samples),
                model_type=nncf.ModelType.TRANSFORMER,
                advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=fix),
            )

    @cached_property
    def _encoder(self) -> Any:
        require("ctranslate2", "ctranslate2")
        model: Any = self._model
        if model.base_model is not model:
            raise UnavailableError("it runs an encoder only without a head")
        library = importlib.import_module("ctranslate2")
        converter = importlib.import_module("ctranslate2.converters").TransformersConverter
        path = converter(self._name).convert(str(Path(self._folder.name) / "ctranslate2"))
        return library.Encoder(path, compute_type="int8", intra_threads=torch.get_num_threads())

    def _ctranslate2(self, inputs: Sequence[Tensor] | None) -> Implementation:
        encoder = self._encoder

        def run(input_ids: Tensor, attention_mask: Tensor) -> Any:
            rows = zip(input_ids.tolist(), attention_mask.sum(1).tolist(), strict=True)
            return encoder.forward_batch([ids[:length] for ids, length in rows])

        def outputs(result: Any) -> list[Tensor]:
            return [torch.from_numpy(np.array(result.last_hidden_state))]

        call: Callable[..., Any] = run if inputs is None else partial(run, *inputs)
        return Implementation(call, own_threads(), outputs)
