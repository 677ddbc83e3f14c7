"""Other ways to run a whole model in float32, each set up at its best."""

import importlib
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .case import Builder, Implementation, UnavailableError
from .cases.graphs import installed_tracing
from .peers import compiled, onnx_session, own_threads, require

# The first with attention as one op, which is faster than what ONNX Runtime's optimisers fuse.
_ONNX_OPSET = 23


def served_in_place(model: nn.Module, calls: Callable[[], object]) -> nn.Module:
    """Optimise a model in place, and make the calls until they take the fast path."""
    runtime = importlib.import_module("fused.runtime")
    runtime.optimize_(model)
    calls()
    if hasattr(runtime, "warm_up"):  # Older versions capture within the call.
        runtime.warm_up(model)
        calls()
        runtime.warm_up(model)
    if not runtime.usage(model).served:
        raise RuntimeError(f"the fast path served no call:\n{runtime.usage(model)}")
    return model


def tensors_of(result: Any) -> list[Tensor]:
    return [leaf for leaf in _leaves(result) if isinstance(leaf, Tensor)]


def _leaves(tree: Any) -> list[Any]:
    """torch's own walk also enters the classes that libraries have registered with it."""
    with suppress(UnavailableError):
        return list(_private("torch.utils._pytree", "tree_leaves")(tree))
    branches = list(tree.values()) if isinstance(tree, Mapping) else tree
    if isinstance(branches, list | tuple):
        return [leaf for branch in branches for leaf in _leaves(branch)]
    return [tree]


def _private(module: str, name: str) -> Any:
    """A name that torch may drop, which must cost no more than the peer that needs it."""
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        raise UnavailableError(f"torch {torch.__version__} has no {module}.{name}") from None


def freezing() -> Any:
    """A block in which `torch.compile` folds constants and packs the weights."""
    return _private("torch._inductor", "config").patch(freezing=True)


def in_torch(model: Callable[..., Any], args: Any, kwargs: Any) -> Implementation:
    return Implementation(partial(model, *args, **kwargs), torch.inference_mode, tensors_of)


class Flat(nn.Module):
    """Tensors in and tensors out, as the exporters want it."""

    def __init__(self, model: Callable[..., Any], args: Any, kwargs: Any) -> None:
        super().__init__()
        self.model, self._example = model, (args, kwargs)
        self.training = False  # Not `eval()`, which would change the model too.

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = iter(tensors)
        replace_each = _private("torch.utils._pytree", "tree_map_only")
        args, kwargs = replace_each(Tensor, lambda _: next(given), self._example)
        return tuple(tensors_of(self.model(*args, **kwargs)))


class ModelPeers:
    """Exports a model once, with free sizes, and fixes them for each case."""

    def __init__(self, model: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._model, self._flat = model, Flat(model, args, kwargs).eval()
        self._example = tuple(tensors_of((args, kwargs)))
        self._folder = tempfile.TemporaryDirectory(prefix="fused-peers-")

    def builders(self, args: Any, kwargs: Any) -> dict[str, Builder]:
        inputs = tensors_of((args, kwargs))
        return {
            "torch.compile": partial(self._frozen, args, kwargs),
            "ONNX Runtime": partial(self._onnx_runtime, inputs),
            "OpenVINO": partial(self._openvino, inputs),
        }

    def for_any_shape(self) -> dict[str, Builder]:
        """Their calls take tensors by name, in the example's order."""
        return {
            "torch.compile": self._frozen_for_any_shape,
            "ONNX Runtime": partial(self._onnx_runtime, None),
            "OpenVINO": partial(self._openvino, None),
        }

    def _frozen_for_any_shape(self) -> Implementation:
        model = self._model
        call = compiled(lambda **tensors: model(**tensors), dynamic=True)

        @contextmanager
        def turn() -> Iterator[None]:  # It compiles again for a batch of one.
            with freezing(), torch.inference_mode():
                yield

        return Implementation(call, turn, tensors_of)

    def _frozen(self, args: Any, kwargs: Any) -> Implementation:
        model = self._model
        implementation = in_torch(compiled(lambda *a, **k: model(*a, **k)), args, kwargs)
        with freezing(), implementation.turn():
            implementation.call()
        return implementation

    @cached_property
    def _onnx_file(self) -> Path:
        return self._export()

    def _export(self) -> Path:
        from onnxscript import optimizer

        path = Path(self._folder.name) / "model.onnx"
        trace = installed_tracing().trace
        with warnings.catch_warnings(action="ignore"), redirect_stdout(sys.stderr):
            program = trace(self._flat, self._example, {}).program
            exported: Any = torch.onnx.export(
                program, opset_version=_ONNX_OPSET, optimize=False, verbose=False
            )
            # The exporter's other rewrites take quadratic time, and the session does as well alone.
            optimizer.inline(exported.model)
            optimizer.fold_constants(exported.model)
            optimizer.remove_unused_nodes(exported.model)
            exported.save(path)
        return path

    def _onnx_runtime(self, inputs: Sequence[Tensor] | None) -> Implementation:
        require("onnx", "onnx", "onnxruntime", "onnxscript")
        import onnx

        declared = onnx.load(self._onnx_file, load_external_data=False).graph.input
        sizes = (
            (axis.dim_param, size)
            for value, tensor in zip(declared, inputs or (), strict=False)
            for axis, size in zip(value.type.tensor_type.shape.dim, tensor.shape, strict=True)
            if axis.dim_param
        )
        session = onnx_session(self._onnx_file, sizes)
        if inputs is None:
            names = [value.name for value in declared]

            def run(*args: Tensor, **tensors: Tensor) -> Any:
                arrays = map(Tensor.numpy, (*args, *tensors.values()))
                return session.run(None, dict(zip(names, arrays, strict=True)))

            return Implementation(run, own_threads(), _from_numpy)
        fed = {value.name: tensor.numpy() for value, tensor in zip(declared, inputs, strict=True)}
        return Implementation(partial(session.run, None, fed), own_threads(), _from_numpy)

    @cached_property
    def _openvino_model(self) -> Any:
        return self._converted()

    def _converted(self) -> Any:
        # Straight from torch, which keeps attention whole.
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            return import_openvino().convert_model(self._flat, example_input=self._example)

    def _openvino(self, inputs: Sequence[Tensor] | None) -> Implementation:
        openvino, model = import_openvino(), self._openvino_model.clone()
        if inputs is not None:
            model.reshape({index: list(tensor.shape) for index, tensor in enumerate(inputs)})
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            # It would choose bfloat16 where the processor has it.
            "INFERENCE_PRECISION_HINT": "f32",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        }
        request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
        infer = partial(request.infer, share_inputs=True, share_outputs=True)

        def run(*args: Tensor, **tensors: Tensor) -> Any:
            return infer([tensor.numpy() for tensor in (*args, *tensors.values())])

        call = run if inputs is None else partial(infer, [tensor.numpy() for tensor in inputs])
        return Implementation(call, own_threads(), lambda result: _from_numpy(result.to_tuple()))


def import_openvino() -> Any:
    require("openvino", "openvino")
    # Without this module, OpenVINO reports no usage statistics.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return importlib.import_module("openvino")


def _from_numpy(arrays: Sequence[Any]) -> list[Tensor]:
    return [torch.from_numpy(array) for array in arrays]
