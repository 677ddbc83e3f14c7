"""The product inside `linear_add_layer_norm`."""

import pytest
import torch
import torch.nn.functional as F

from fused.launch import settings
from fused.ops import gemm
from tests.ops.backends import TARGETS, as_params

_CPU = [target for target in TARGETS if not target.name.startswith("cuda")]
# Rows, depth and columns: tails of each, several blocks of depth, and several blocks of rows.
_SIZES = [(1, 1, 1), (2, 64, 8), (5, 3, 17), (17, 801, 9), (7, 1600, 33), (200, 19, 12)]


def _exactly_summable(*shape, dtype=torch.float32):
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(0)).to(dtype)


@pytest.mark.parametrize("target", as_params(_CPU), ids=lambda target: target.name)
def test_dots_rounds_the_exact_product_once(target, threads):
    if target.missing:
        pytest.skip(target.missing)
    threads(2)
    with settings.using_backend(target.backend), settings.require_kernels():
        for dtype in target.dtypes[:2]:
            for rows, depth, columns in _SIZES:
                x = _exactly_summable(rows, depth + 2, dtype=dtype)[:, 1:-1]
                weight = _exactly_summable(columns, depth, dtype=dtype)
                wanted = F.linear(x.double(), weight.double()).to(dtype)
                assert torch.equal(gemm.DOTS(x, weight), wanted), (dtype, rows, depth, columns)


def test_an_infinity_stays_in_its_row_and_column():
    x, weight = torch.ones(4, 19), torch.ones(11, 19)
    x[1, -1] = weight[-1, 0] = torch.inf
    assert torch.equal(gemm.DOTS(x, weight), F.linear(x, weight))


def test_a_planned_product_still_follows_gradients_and_autocast():
    x, weight = _exactly_summable(2, 16), _exactly_summable(8, 16)
    for _ in range(2):
        assert torch.equal(gemm.linear(x, weight), F.linear(x, weight))
    with torch.autocast("cpu"):
        assert gemm.linear(x, weight).dtype == torch.bfloat16
    assert gemm.linear(x, weight.requires_grad_()).grad_fn is not None
