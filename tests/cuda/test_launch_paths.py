"""Every way in which a CUDA kernel can be launched gives the reference's answer."""

import functools
from contextlib import contextmanager

import pytest
import torch

from fused import ops
from fused.launch.settings import using_backend
from fused.launch.tracing import tensors_in
from tests.cuda.host.backend import MULTIPROCESSORS
from tests.cuda.paths import EXAMPLES, PATHS
from tests.marks import exhaustive_unless
from tests.ops.backends import DTYPES
from tests.ops.example import LAYOUTS, Maker
from tests.ops.examples.norms import FLOAT32_PARAMETERS
from tests.ops.oracle import assert_identical, assert_matches, differentiable, evaluate
from tests.ops.test_contract import Setup
from tools.cuda_resources import all_kernels

# The contract test has the half types' conversions.
each_dtype = pytest.mark.parametrize(
    "dtype",
    exhaustive_unless(lambda dtype: dtype == torch.float32, DTYPES),
    ids=lambda dtype: str(dtype)[6:],
)


@contextmanager
def running_on(target):
    with using_backend(target.backend, target.device), ops.require_kernels():
        yield


def launches_of(host, call):
    host.backend.launches.clear()
    with running_on(host):
        call()
    return list(host.backend.launches)


@functools.cache
def checked_launches(host, path, dtype):
    return launches_of(host, lambda: path.check(Setup(host, dtype)))


def named(name):
    return next(path for path in PATHS if path.name == name)


@each_dtype
@pytest.mark.parametrize("path", PATHS, ids=str)
def test_cuda_launch_path(target, path, dtype):
    if target.device == "cpu":
        assert checked_launches(target, path, dtype)
    else:
        with running_on(target):
            path.check(Setup(target, dtype))


@each_dtype
def test_the_paths_launch_every_cuda_function_that_is_compiled(host, dtype):
    launched = {launch.kernel for path in PATHS for launch in checked_launches(host, path, dtype)}
    for kernel in all_kernels(dtype):
        functions = host.backend.functions(kernel)
        assert functions
        assert [name for address, name in functions.items() if address not in launched] == []


@pytest.mark.parametrize("name", ["more_rows_than_blocks", "more_strips_than_blocks"])
def test_cuda_blocks_loop_when_the_grid_is_full(host, name):
    assert checked_launches(host, named(name), torch.float32)[0].blocks == 256 * MULTIPROCESSORS


def test_cuda_sums_take_one_block_and_then_cub(host):
    functions = host.backend.functions(all_kernels(torch.float32)[-1])
    small, large = (
        checked_launches(host, named(name), torch.float32)[0]
        for name in ("one_block", "device_wide")
    )
    assert (functions[small.kernel].partition("<")[0], small.blocks) == ("sum_rows", 1)
    assert functions[large.kernel].startswith("cub::")


def test_a_cuda_broadcast_gradient_splits_rows_across_blocks(host):
    x, bias = torch.randn(4096, 8), torch.randn(8, requires_grad=True)
    launches = launches_of(
        host, lambda: ops.elementwise(x, bias, ("add", "tanh")).backward(torch.ones_like(x))
    )
    assert launches[1].blocks >= 4 * MULTIPROCESSORS


@pytest.mark.parametrize("example", sorted({path.example for path in PATHS}))
@pytest.mark.exhaustive
def test_each_cuda_pointer_may_be_the_only_unaligned_one(target, example):
    op, make = EXAMPLES[example].op, Maker(torch.bfloat16, target.device)
    args = EXAMPLES[example].args(make, 3, 32)
    positions = differentiable(op, args)
    with running_on(target):
        grads = [make.parameter(*result.shape) for result in evaluate(op, args)]
        for odd in (t for t in tensors_in([*args, *grads]) if t.is_floating_point() and t.dim()):
            moved, moved_grads = (
                [LAYOUTS["misaligned"](a) if a is odd else a for a in group]
                for group in (args, grads)
            )
            got = evaluate(op, moved, positions, moved_grads)
            assert_matches(op, got, moved, positions, moved_grads)


@pytest.mark.parametrize("width", [520, 521])
def test_cuda_norms_take_float32_parameters_beside_half_inputs(target, width):
    op, make = EXAMPLES["layer_norm-affine"].op, Maker(torch.bfloat16, target.device)
    x, shape, weight, bias, eps = FLOAT32_PARAMETERS(make, 5, width)
    grad = make.parameter(5, width)
    with running_on(target):
        got = evaluate(op, (x, shape, weight, bias, eps), (0, 2, 3), [grad])
    wanted = evaluate(op.reference, (x.float(), shape, weight, bias, eps), (0, 2, 3), [grad])
    assert [tensor.dtype for tensor in got] == [x.dtype, x.dtype, weight.dtype, bias.dtype]
    for ours, theirs in zip(got, wanted, strict=True):
        torch.testing.assert_close(ours, theirs.to(ours.dtype))


@pytest.mark.parametrize("name", ["tall", "many_rows_a_team", "parts_in_two_rounds"])
def test_a_cuda_sum_has_the_same_bits_in_any_order_of_threads(target, name):
    with running_on(target):
        first, second = (named(name).check(Setup(target, torch.float32)) for _ in range(2))
    assert_identical(first, second)


@pytest.mark.parametrize("norm", [ops.layer_norm, ops.rms_norm], ids=["layer", "rms"])
@pytest.mark.parametrize("size", [1e19, 1e30, 3e37])
def test_cuda_norms_survive_squares_that_overflow(target, norm, size):
    x = torch.randn(3, 640, generator=torch.Generator().manual_seed(0)).to(target.device)
    with running_on(target):
        torch.testing.assert_close(norm(x * size, 640, eps=1e-12), norm(x, 640, eps=1e-12))


def test_empty_input_launches_no_cuda_kernel(host):
    def run_all():
        for example in EXAMPLES.values():
            example.op(*example.args(Maker(torch.float32), 0, 8))

    assert launches_of(host, run_all) == []


@pytest.mark.parametrize("label", [-1, 8, 2**40])
def test_a_bad_label_trips_the_cuda_assertion(host, label):
    args = torch.zeros(2, 8), torch.tensor([0, label]), None, -100, "mean", 0.0
    with running_on(host), pytest.raises(RuntimeError, match="device-side assert"):
        torch.ops.fused.cross_entropy_backward(torch.ones(()), *args)
    with running_on(host), pytest.raises(IndexError, match=f"one is {label}"):
        torch.ops.fused.cross_entropy(*args)
