"""The base of a race as torch.compile and ONNX Runtime would run it."""

import contextlib
import copy
import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from fused.benchmarks import peers
from fused.benchmarks.model_peers import Flat, tensors_of
from fused.errors import UsageError, require_extra
from fused.harness.racing.definition import Contender
from fused.harness.racing.entrants import Entrant


def compiled(base: Contender) -> Contender:
    function: Contender = peers.compiled(lambda *arguments: base(*arguments))
    if not isinstance(base, torch.nn.Module):
        return function
    # A module with the same parameters, so that its backward pass does the same work.
    twin = copy.copy(base)
    twin.forward = function
    return twin


def onnx_runtime(base: Contender, arguments: Sequence[Any]) -> Entrant:
    require_extra("onnx", "onnx", "onnxruntime", "onnxscript")
    tensors = [each.detach() for each in tensors_of(arguments)]
    if any(not each.is_cpu or each.dtype == torch.bfloat16 for each in tensors):
        raise UsageError("it is raced on the CPU only, and not in bfloat16")
    names = [f"input_{i}" for i in range(len(tensors))]
    examples = tuple(each.clone(memory_format=torch.contiguous_format) for each in tensors)
    with _quietly():
        flat = Flat(base, arguments, {})
        program = torch.onnx.export(flat, examples, input_names=names, opset_version=23)
    assert program is not None
    session = peers.onnx_session(program.model_proto.SerializeToString())
    used = {each.name for each in session.get_inputs()}
    # These share the arguments' memory, and so follow their values.
    feed = {name: t.numpy() for name, t in zip(names, tensors, strict=True) if name in used}
    return Entrant(partial(session.run, None, feed), peers.own_threads(), is_flat=True)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter prints its progress, and warns of packages that it could have used."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logger.setLevel(level)
