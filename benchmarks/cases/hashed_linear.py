"""A hashed layer on bags of 64-bit keys, against its plain-torch reference."""

import importlib
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..case import Case, Mode, PreparedCase, installed_ops
from ..inputs import Inputs
from ..workload import Workload

_BUCKETS, _SEED = 1 << 16, 0


def _inputs(terms: int, make: Inputs, rows: int, keys: int, outputs: int) -> dict[str, Tensor]:
    values = make.normal(rows * keys)
    named = {
        "values": values,
        "offsets": torch.arange(rows + 1, device=values.device) * keys,
        "keys": make.labels(rows * keys, 2**63 - 1),
        "weight": make.normal(_BUCKETS),
    }
    return named | ({"mixing": make.normal(terms)} if terms else {})


def _prepare(name: str, terms: int, case: Case, device: torch.device) -> PreparedCase:
    installed_ops("hashed_linear")
    reference = importlib.import_module("fused.ops.registry").OPS["hashed_linear"].reference
    outputs = case.shape[-1]

    def eager(
        values: Tensor, offsets: Tensor, keys: Tensor, weight: Tensor, mixing: Any = None
    ) -> Any:
        return reference(values, offsets, keys, weight, mixing, outputs, None, _SEED, False)

    def fused(ops: Any, values: Tensor, offsets: Tensor, keys: Tensor, *parameters: Tensor) -> Any:
        weight, *mixing = parameters
        return ops.hashed_linear((offsets, keys, values), weight, outputs, *mixing, seed=_SEED)

    # A hash and its look-up count as one operation, beside the multiplication and the addition.
    flops = 3 * max(terms, 1)
    workload = Workload(name, ("hashed_linear",), partial(_inputs, terms), eager, fused, flops)
    prepared = workload.prepare(case, device)
    return replace(prepared, peers={"torch.compile": prepared.peers["torch.compile"]})


def _case(terms: int, *shape: int, dtype: str = "float32", mode: Mode = Mode.FORWARD) -> Case:
    """The shape is rows by keys in each row by outputs."""
    name = f"hashed_linear_{terms}_terms" if terms else "hashed_linear"
    return Case(name, shape, dtype, mode, frozenset(["sparse"]), partial(_prepare, name, terms))


CASES = [
    _case(0, 1, 64, 256),
    _case(0, 128, 64, 10),
    _case(0, 128, 64, 256),
    _case(0, 128, 64, 256, dtype="bfloat16"),
    _case(0, 128, 64, 256, mode=Mode.BACKWARD),
    _case(4, 32, 64, 256),
    _case(4, 32, 64, 256, mode=Mode.BACKWARD),
]
