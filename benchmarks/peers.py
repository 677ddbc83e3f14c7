"""What the kernels are measured against, each set up as someone who wanted it to win would."""

import importlib.util
import os
import threading
import time
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .case import Implementation, UnavailableError

_ONNX_TYPES = {
    torch.float32: "float",
    torch.bfloat16: "bfloat16",
    torch.float16: "float16",
    torch.int64: "int64",
}
# Long enough to bridge back-to-back calls, short enough to wait out after a turn.
_ONNX_SPIN_MICROSECONDS = 1000
_LONGEST_SPIN_SECONDS = 0.03


def compiled(function: Callable[..., Any], dynamic: bool = False) -> Callable[..., Any]:
    """`torch.compile` as one graph, by default for one static shape."""
    # Dynamo keeps its variants on the code object, and stops compiling after a few. A copy of the
    # code starts with none, so no call checks another case's guards or falls back to eager.
    assert isinstance(function, types.FunctionType)
    fresh = types.FunctionType(
        function.__code__.replace(),
        function.__globals__,
        argdefs=function.__defaults__,
        closure=function.__closure__,
    )
    return torch.compile(fresh, fullgraph=True, dynamic=dynamic)


def copy_floor(bytes_moved: int, device: torch.device) -> Implementation:
    """A copy between two existing buffers that moves as many bytes, half read and half written."""
    source = torch.ones(max(bytes_moved // 8, 1), dtype=torch.float32, device=device)
    return Implementation(partial(torch.zeros_like(source).copy_, source), outputs=None)


def onnx_runtime(nodes: str, inputs: Mapping[str, torch.Tensor]) -> Implementation:
    """A session for `nodes`, which are in ONNX's text syntax and compute `result` from `inputs`."""
    require("onnx", "onnx", "onnxruntime")
    import onnxruntime

    # As in an exported model, parameters are constants that the session may pack.
    constants = {name: t for name, t in inputs.items() if is_parameter(name)}
    fed = {name: tensor for name, tensor in inputs.items() if name not in constants}
    dtype = next(iter(fed.values())).dtype
    errors = onnxruntime.capi.onnxruntime_pybind11_state
    try:
        session = onnx_session(_onnx_model(nodes, fed, constants, dtype))
    except errors.NotImplemented as error:
        raise UnavailableError(f"has no {_ONNX_TYPES[dtype]} kernel for some ops") from error

    if dtype == torch.bfloat16:  # NumPy has no such type.
        values = {name: onnxruntime.OrtValue.from_dlpack(t) for name, t in fed.items()}
        call = partial(session.run_with_ort_values, ["result"], values)
    else:
        call = partial(session.run, ["result"], {name: t.numpy() for name, t in fed.items()})
    return Implementation(call, own_threads(), lambda results: [*map(torch.from_dlpack, results)])


def is_parameter(name: str) -> bool:
    return name.endswith(("weight", "bias"))


def require(extra: str, *modules: str) -> None:
    if not all(map(importlib.util.find_spec, modules)):
        raise UnavailableError(f"not installed; it comes with fused-bench's '{extra}' extra")


def onnx_session(model: bytes | Path, sizes: Iterable[tuple[str, int]] = ()) -> Any:
    """On as many threads as torch has. `sizes` fix the model's free ones, by their names."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.inter_op_num_threads = 1
    options.log_severity_level = 4
    options.add_session_config_entry(
        "session.intra_op.spin_duration_us", str(_ONNX_SPIN_MICROSECONDS)
    )
    for name, size in sizes:
        options.add_free_dimension_override_by_name(name, size)
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def _onnx_model(
    nodes: str,
    fed: Mapping[str, torch.Tensor],
    constants: Mapping[str, torch.Tensor],
    dtype: torch.dtype,
) -> bytes:
    import onnx

    arguments = ", ".join(f"{_ONNX_TYPES[t.dtype]}{list(t.shape)} {n}" for n, t in fed.items())
    model = onnx.parser.parse_model(
        '<ir_version: 11, opset_import: ["" : 23, "com.microsoft" : 1]>'
        f"peer ({arguments}) => ({_ONNX_TYPES[dtype]}[] result) {{ {nodes} }}"
    )
    element_type = model.graph.output[0].type.tensor_type.elem_type
    for name, tensor in constants.items():
        raw = tensor.view(torch.uint8).numpy().tobytes()
        model.graph.initializer.append(
            onnx.helper.make_tensor(name, element_type, tensor.shape, raw, raw=True)
        )
    return bytes(model.SerializeToString())


def own_threads() -> Callable[[], AbstractContextManager[object]]:
    """The turn of a peer that has workers of its own."""
    return with_the_cores_to_itself if torch.get_num_threads() > 1 else nullcontext


@contextmanager
def with_the_cores_to_itself() -> Iterator[None]:
    """Idle workers of torch and of ONNX Runtime both spin, and would slow each other's turns."""
    _wait_for_other_threads()
    yield
    _wait_for_other_threads()


def _wait_for_other_threads() -> None:
    deadline = time.monotonic() + _LONGEST_SPIN_SECONDS
    while time.monotonic() < deadline and _another_thread_may_be_running():
        time.sleep(0.0005)


def _another_thread_may_be_running() -> bool:
    tasks = Path(f"/proc/{os.getpid()}/task")
    if not tasks.is_dir():
        return True
    for task in tasks.iterdir():
        with suppress(OSError):  # The thread has ended.
            state = (task / "stat").read_bytes().rpartition(b")")[2].split()[0]
            if state == b"R" and int(task.name) != threading.get_native_id():
                return True
    return False
