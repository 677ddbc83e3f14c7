"""For each name on standard input, forks and uses the product with that private torch name gone."""

import os
import pkgutil
import sys
import traceback
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from fused import torch_compat


def remove(name):
    """Only from fused's sight, since torch needs some of these itself."""
    path, resolve = torch_compat.NAMES[name].path, pkgutil.resolve_name

    def resolve_others(wanted):
        return resolve(f"{wanted}_gone" if wanted == path else wanted)

    with mock.patch("pkgutil.resolve_name", resolve_others):
        missing = {private.path for private in torch_compat.missing()}
    assert path in missing
    for other in missing - {path}:  # An older torch may really lack some.
        with pytest.raises((AttributeError, ImportError)):
            resolve(other)


def check_ops():
    from fused import ops

    x, weight = torch.randn(4, 8, requires_grad=True), torch.randn(8)
    for _ in range(2):
        ours, theirs = ops.layer_norm(x, 8, weight), F.layer_norm(x, (8,), weight)
        assert_close(ours, theirs)
        assert_close(*(torch.autograd.grad(y, x, x.detach()) for y in (ours, theirs)))
    x = x.detach()
    assert_close(torch.vmap(ops.softmax)(x), x.softmax(-1))
    assert_close(ops.softmax(x, out=torch.empty_like(x)), x.softmax(-1))
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, x.cos())
        results = (ops.softmax(dual), dual.softmax(-1))
        assert_close(*(tuple(torch.autograd.forward_ad.unpack_dual(y)) for y in results))
    pruned = x.relu()
    assert_close(ops.sparse_linear(x, pruned.to_sparse_csr()), F.linear(x, pruned))
    rows = (pruned.to_sparse(), pruned.to_sparse_csr())
    assert_close(*(ops.hashed_linear(matrix, weight, 3) for matrix in rows))
    with torch.autocast("cpu"):
        assert ops.sparse_linear(x, pruned.to_sparse_csr()).dtype == torch.bfloat16
        assert ops.cross_entropy(x.bfloat16(), torch.arange(4)).dtype == torch.float32


@torch.no_grad()
def check_optimize():
    import fused

    model, x = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Softplus()).eval(), torch.randn(3, 64)
    fast = fused.optimize(model, (x,))
    for batch in (x, x, x[:2]):
        assert_close(fast(batch), model(batch))
    model[0].weight.data[5, 3] += 1
    assert_close(fast(x), model(x))


def check_bench():
    import fused

    (row,) = fused.bench("bias_gelu 1x3072 float32", seconds=0).rows
    assert row.ratio, row.note


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.export.export(nn.Linear(2, 2), (torch.ones(2, 2),))  # Its imports are paid for once.
    for line in sys.stdin:
        if not os.fork():
            try:
                remove(line.strip())
                check_ops(), check_optimize(), check_bench()
                print("right", flush=True)
            except BaseException:
                print(repr(traceback.format_exc()), flush=True)
            os._exit(0)
        if status := os.wait()[1]:
            print(f"died with status {status}", flush=True)


if __name__ == "__main__":
    main()
