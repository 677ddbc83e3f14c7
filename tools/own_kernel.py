"""A user's way from a kernel to a model: record, race, replace, and the gain beside the forecast.

python -m tools.own_kernel llama --tokens 8   # SmolLM2-135M's RMS norm
python -m tools.own_kernel gpt2               # DistilGPT2's GELU
"""

import argparse
import copy
import ctypes
import os
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModel

import fused

# As a user might write them: plain loops, which the compiler vectorises.
_SOURCE = """
#include <cmath>

extern "C" void rms_norm(const float* x, const float* w, float* y, long rows, long n, float eps) {
  for (long row = 0; row < rows; ++row, x += n, y += n) {
    float squares = 0;
    for (long i = 0; i < n; ++i) squares += x[i] * x[i];
    const float scale = 1 / std::sqrt(squares / n + eps);
    for (long i = 0; i < n; ++i) y[i] = x[i] * scale * w[i];
  }
}

extern "C" void gelu(const float* x, float* y, long n) {
  for (long i = 0; i < n; ++i) {
    const float u = -1.59576912f * x[i] * (1 + 0.044715f * x[i] * x[i]);
    y[i] = x[i] / (1 + std::exp(std::fmin(std::fmax(u, -80.f), 80.f)));
  }
}
"""


@cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        built, compiler = Path(folder, "own.o"), os.environ.get("CXX", "c++")
        flags = ["-O3", "-march=native", "-ffast-math", "-fPIC", "-c", "-x", "c++"]
        subprocess.run([compiler, *flags, "-", "-o", built], input=_SOURCE, text=True, check=True)
        # Linked without -ffast-math, which would turn denormals off for the whole process.
        subprocess.run([compiler, "-shared", built, "-o", f"{built}.so", "-lm"], check=True)
        library = ctypes.CDLL(f"{built}.so")
    library.rms_norm.argtypes = [*[ctypes.c_void_p] * 3, *[ctypes.c_long] * 2, ctypes.c_float]
    library.gelu.argtypes = [*[ctypes.c_void_p] * 2, ctypes.c_long]
    return library


def _dense(tensor: Tensor) -> Tensor:
    if tensor.dtype is not torch.float32 or not tensor.is_cpu:
        raise TypeError("the kernel takes float32 on the CPU")
    return tensor.contiguous()


@torch.library.custom_op("mine::rms_norm", mutates_args=())
def my_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x, weight, width = _dense(x), _dense(weight), x.shape[-1]
    if weight.shape != (width,):
        raise ValueError("the weight must be as wide as x")
    y = torch.empty_like(x)
    _library().rms_norm(
        x.data_ptr(), weight.data_ptr(), y.data_ptr(), x.numel() // width, width, eps
    )
    return y


@torch.library.custom_op("mine::gelu", mutates_args=())
def my_gelu(x: Tensor) -> Tensor:
    y = torch.empty_like(x := _dense(x))
    _library().gelu(x.data_ptr(), y.data_ptr(), x.numel())
    return y


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


def gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


# The model, the path of one such module, the reference, the kernel, and the module's new forward.
_SUBJECTS: dict[str, tuple[str, str, Any, Any, Callable[..., Tensor]]] = {
    "llama": (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "norm",
        rms_norm,
        my_rms_norm,
        lambda self, x: my_rms_norm(x, self.weight, self.variance_epsilon),
    ),
    "gpt2": ("distilbert/distilgpt2", "h.0.mlp.act", gelu, my_gelu, lambda self, x: my_gelu(x)),
}


def _edited_by_hand(model: Any, kind: type, forward: Callable[..., Tensor]) -> Any:
    """The kernel and no other change, which is what the forecast is of."""
    edited = copy.deepcopy(model, {id(each): each for each in model.parameters()})
    for module in edited.modules():
        if isinstance(module, kind):
            vars(module)["forward"] = forward.__get__(module)
    return edited


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subject", choices=_SUBJECTS)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--seconds", type=float, default=40, help="0 stops at the forecast")
    options = parser.parse_args()
    name, path, reference, kernel, forward = _SUBJECTS[options.subject]
    torch.set_num_threads(1)
    _library()
    model = AutoModel.from_pretrained(name, dtype=torch.float32, use_cache=False).eval()
    kind, replace = type(model.get_submodule(path)), {reference: kernel}
    ids = torch.randint(1000, (1, options.tokens), generator=torch.Generator().manual_seed(0))

    for _ in range(3):
        model(ids)
    calls = fused.record_calls(lambda: [model(ids) for _ in range(5)], kind)
    print(calls, fused.race({"eager": kind, "mine": kernel}, calls=calls), sep="\n\n")
    if not options.seconds:
        return

    ways = {
        "eager": model,
        "by hand": _edited_by_hand(model, kind, forward),
        "fuse+replace": fused.fuse(model, (ids,), replace=replace),
        "fuse": fused.fuse(model, (ids,)),
        "optimize+replace": fused.optimize(model, (ids,), replace=replace),
        "optimize": fused.optimize(model, (ids,)),
    }
    sides = {key: lambda way=way: way(ids).last_hidden_state for key, way in ways.items()}
    table = fused.race(sides, seconds=options.seconds)
    print(f"\n{table}\n")
    (row,) = table.rows
    for peer in row.peers:  # A ratio is the second side's time over this one's.
        if row.ratio and peer.ratio:
            gain = peer.ratio.estimate / row.ratio.estimate
            print(f"{peer.name}: {gain:.3f}× eager, {peer.check}")


if __name__ == "__main__":
    main()
