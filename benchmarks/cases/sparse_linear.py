"""A pruned linear layer against the same layer dense, and against torch's own CSR product."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..case import FUSED, Builder, Case, Implementation, Mode, PreparedCase, installed_ops
from ..inputs import Inputs
from ..workload import BERT_INNER_WIDTH, BERT_WIDTH

DENSE, TORCH_CSR = "dense", "torch CSR"
# Tensor.to_sparse_csr gives int64 indices. With int32 both products have less to read.
_INDICES = {"sparse_linear": torch.int64, "sparse_linear_int32": torch.int32}
_PERCENTAGES = (1, 2, 5, 10, 20, 30, 40, 50, 70, 100)


def _torch_csr(x: Tensor, weight: Tensor, bias: Tensor) -> Callable[[], Tensor]:
    """Its fastest spellings. F.linear on a CSR weight takes up to 15 times as long."""
    if len(x) == 1:
        return partial(torch.addmv, bias, weight, x[0])
    # The result is left transposed.
    return partial(torch.addmm, bias[:, None], weight, x.T)


def _compressed(dense: Tensor, index_dtype: torch.dtype) -> Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        weight = dense.to_sparse_csr()
    indices = (weight.crow_indices().to(index_dtype), weight.col_indices().to(index_dtype))
    return torch.sparse_csr_tensor(*indices, weight.values(), dense.shape, check_invariants=True)


def _prepare(
    percent: int, index_dtype: torch.dtype, case: Case, device: torch.device
) -> PreparedCase:
    ops, make = installed_ops("sparse_linear"), Inputs(case.dtype, device)
    rows, outputs, inputs = case.shape
    kept = make.labels(outputs * inputs, 100).view(outputs, inputs) < percent
    x, bias = make.normal(rows, inputs), make.normal(outputs)
    dense = make.matrix(outputs, inputs) * kept
    weight = _compressed(dense, index_dtype)
    offsets, columns, values = weight.crow_indices(), weight.col_indices(), weight.values()
    bytes_moved = sum(t.nbytes for t in (x, offsets, columns, values, bias)) + rows * bias.nbytes
    flops = 2 * rows * len(values)
    contest = partial(PreparedCase, arguments=(x,), new_values=lambda: (make.normal(*x.shape),))

    if case.mode is Mode.FORWARD:
        implementations: dict[str, Builder] = {
            DENSE: lambda: Implementation(partial(F.linear, x, dense, bias)),
            FUSED: lambda: Implementation(partial(ops.sparse_linear, x, weight, bias)),
        }
        if case.dtype == "float32":  # On the CPU torch's product has no half types.
            implementations[TORCH_CSR] = lambda: Implementation(
                _torch_csr(x, weight, bias), outputs=lambda result: [result.view(-1, rows).T]
            )
        return contest(implementations, lambda: [F.linear(x, dense, bias)], bytes_moved, flops)

    upstream = make.normal(rows, outputs)

    def trained(function: Callable[..., Tensor], *arguments: Tensor) -> Implementation:
        leaves = [tensor.detach().requires_grad_() for tensor in arguments]

        def call() -> tuple[Tensor, ...]:
            result = function(*leaves)
            return result, *torch.autograd.grad(result, leaves, upstream.to(result.dtype))

        return Implementation(call, outputs=at_entries)

    def at_entries(found: Sequence[Any]) -> list[Tensor]:
        result, grad_x, grad_weight, grad_bias = found
        return [
            result,
            grad_x,
            grad_weight[kept] if grad_weight.dim() == 2 else grad_weight,
            grad_bias,
        ]

    def fused(x: Tensor, values: Tensor, bias: Tensor) -> Any:
        return ops.sparse_linear(x, (offsets, columns, values), bias)

    return contest(
        {
            DENSE: partial(trained, F.linear, x, dense, bias),
            FUSED: partial(trained, fused, x, values, bias),
        },
        lambda: at_entries(trained(F.linear, x, dense, bias).call()),
        3 * bytes_moved,
        3 * flops,
    )


def _case(
    name: str, rows: int, dtype: str = "float32", mode: Mode = Mode.FORWARD, percent: int = 10
) -> Case:
    shape, prepare = (
        (rows, BERT_INNER_WIDTH, BERT_WIDTH),
        partial(_prepare, percent, _INDICES[name]),
    )
    return Case(name, shape, dtype, mode, frozenset(["sparse"]), prepare, DENSE)


def _at_density(name: str, rows: int, percent: int) -> Case:
    series = f"{name}, {rows} row{'s' * (rows > 1)}"
    return replace(
        _case(name, rows, percent=percent),
        workload=f"{name}_{percent}%",
        groups=frozenset(["density"]),
        parameters=(("workload", series), ("density %", str(percent))),
    )


CASES = [
    *(_case(name, rows) for name in _INDICES for rows in (1, 16, 128)),
    *(_case("sparse_linear", rows, "bfloat16") for rows in (1, 128)),
    _case("sparse_linear", 128, mode=Mode.BACKWARD),
    *(
        _at_density(name, rows, percent)
        for name in _INDICES
        for percent in _PERCENTAGES
        for rows in (1, 128)
    ),
]
