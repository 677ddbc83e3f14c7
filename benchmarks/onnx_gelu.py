"""PyText's GELU in ONNX Runtime, from torch's own export and from `fused.export_onnx`.

    python -m benchmarks.onnx_gelu

It is not a case, since the memory probe sees only torch's allocator. Peak memory is the growth
of a fresh process's resident set over a call, so it needs Linux.
"""

import multiprocessing
import re
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

import fused

from .networks import PyTextGelu

_SHAPE = (8, 128, 3072)


def _session_call(path: Path) -> Callable[[], object]:
    """With all of ONNX Runtime's own optimisations, on one thread."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    x = np.random.default_rng(0).standard_normal(_SHAPE, dtype=np.float32)
    return partial(session.run, None, {"x": x})


def _peak_bytes(path: Path) -> int:
    def status(field: str) -> int:
        text = Path("/proc/self/status").read_text()
        return int(re.findall(rf"{field}:\s+(\d+) kB", text)[0]) * 1024

    call = _session_call(path)
    before = status("VmRSS")
    call()
    return status("VmHWM") - before


def main() -> None:
    import onnx

    # asv imports this file beside old commits too, and takes any `time_` name for a benchmark.
    from fused.measure.timing.timer import time_in_turns

    model, args = PyTextGelu().eval(), (torch.randn(_SHAPE),)
    with tempfile.TemporaryDirectory() as folder:
        names = ("torch.onnx.export", "fused.export_onnx", "with ort_ops")
        paths = {name: Path(folder, f"{index}.onnx") for index, name in enumerate(names)}
        stock, standard, contrib = paths.values()
        torch.onnx.export(model, args, stock, opset_version=20, verbose=False)
        fused.export_onnx(model, args, standard)
        fused.export_onnx(model, args, contrib, ort_ops=True)
        times = time_in_turns({n: _session_call(path) for n, path in paths.items()}, seconds=3)
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            peaks = pool.map(_peak_bytes, paths.values(), chunksize=1)
        print(f"{'x'.join(map(str, _SHAPE))} float32, 1 thread")
        for (name, path), peak in zip(paths.items(), peaks, strict=True):
            nodes, latency = len(onnx.load(path).graph.node), statistics.median(times[name])
            print(f"{name:18} nodes {nodes}  peak {peak / 2**20:5.1f} MiB  {latency * 1e3:.2f} ms")


if __name__ == "__main__":
    main()
