"""Every op's dtypes under autocast. Fake CUDA tensors go through torch's real autocast dispatch."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from fused import ops
from fused.launch.settings import using_backend
from tests.ops.example import Maker, all_examples
from tests.ops.oracle import as_tuple, differentiable

# These references index, which a torch without CUDA cannot do to a fake CUDA tensor.
INDEXING = ("sparse_linear", "hashed_linear")
EXAMPLES = [e for e in all_examples() if not e.variant and e.op_name not in INDEXING]
each_device = pytest.mark.parametrize(
    ("device", "half"), [("cpu", torch.bfloat16), ("cuda", torch.float16)], ids=["cpu", "cuda"]
)


@contextmanager
def autocast(device, dtype):
    """`torch.autocast` turns itself off where there is no GPU."""
    before = torch.get_autocast_dtype(device)
    torch.set_autocast_enabled(device, True)
    torch.set_autocast_dtype(device, dtype)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device, False)
        torch.set_autocast_dtype(device, before)


@pytest.fixture(autouse=True)
def _as_if_there_were_cuda_kernels():
    """Otherwise every call on CUDA would take the reference, and so agree with it."""
    with using_backend(SimpleNamespace(prepare=lambda kernel: None, replayable=False), "cuda"):
        yield


@each_device
def test_sparse_linear_narrows_as_linear_does(device, half):
    with FakeTensorMode(), autocast(device, half):
        x, values = torch.empty(2, 5, device=device), torch.empty(7, device=device)
        indices = [torch.empty(n, dtype=torch.int64, device=device) for n in (4, 7)]
        assert ops.sparse_linear(x, (*indices, values)).dtype == half


@pytest.mark.parametrize("example", EXAMPLES, ids=str)
@each_device
def test_results_have_the_dtypes_of_the_reference(example, device, half):
    args = example.args(Maker(torch.float32), 4, 19)
    floating = differentiable(example.op, args)
    for narrowed in ((), floating[:1], floating):
        with FakeTensorMode(), autocast(device, half):
            fakes = [
                torch.empty(arg.shape, dtype=half if i in narrowed else arg.dtype, device=device)
                if torch.is_tensor(arg)
                else arg
                for i, arg in enumerate(args)
            ]
            ours, theirs = (
                [result.dtype for result in as_tuple(function(*fakes))]
                for function in (example.op, example.op.reference)
            )
        assert ours == theirs, narrowed
