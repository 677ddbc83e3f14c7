"""The native autograd node, against the Function in Python and against torch's own nodes."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fused import ops
from fused.launch import autograd_node, shortcut
from fused.launch.shortcut import Shortcut
from fused.ops.elementwise import BINARY, ELEMENTWISE, UNARY
from tests.ops.example import Maker, all_examples
from tests.ops.oracle import as_tuple, assert_identical, differentiable, evaluate

# These call torch's own ops between their kernels.
IRREGULAR = ("sparse_linear", "hashed_linear", "per_sample", "interleaved", "outer_product")


@pytest.fixture(autouse=True)
def _with_the_node():
    if autograd_node.start_build() is None or shortcut.extension() is None:
        pytest.skip("the node cannot be built here")


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def natively(function, *args):
    """The result of a call whose backward pass has been planned."""
    for _ in ("taught", "planned"):
        inputs = [arg for arg in args if torch.is_tensor(arg)]
        result = function(*args)
        torch.autograd.grad(result, inputs, torch.ones_like(result))
    result = function(*args)
    assert type(result.grad_fn).__name__ == "CppFunction"
    return result


@pytest.mark.parametrize("example", [e for e in all_examples() if not e.variant], ids=str)
@pytest.mark.parametrize("layouts", [["contiguous"], ["transposed", "sliced"]], ids="-".join)
def test_a_replay_gives_the_bits_of_python_on_new_data(example, layouts, monkeypatch):
    def run(seed):
        make = Maker(torch.float32, layouts=layouts, seed=seed)
        args = example.args(make, 4, 19)
        grads = [make.parameter(*result.shape) for result in as_tuple(example.op(*args))]
        return evaluate(example.op, args, differentiable(example.op, args), grads)

    Shortcut.forget_all()
    in_python = run(0)
    run(1)
    if layouts == ["contiguous"] and not any(word in str(example) for word in IRREGULAR):
        monkeypatch.setattr("fused.dispatching.gradient_plans._Backward._run", None)
    assert_identical(in_python, run(0))


def test_a_plan_does_not_depend_on_what_the_first_call_shared():
    Shortcut.forget_all()
    x, y = leaves((3, 5), (3, 5))
    for _ in range(2):
        ops.silu_mul(x, x).backward(x)
    grad = torch.randn(3, 5)
    ours, theirs = (
        torch.autograd.grad(z, (x, y), grad) for z in (ops.silu_mul(x, y), F.silu(x) * y)
    )
    assert_close(ours, theirs)


def test_each_choice_of_inputs_and_layout_of_the_gradient_has_its_own_plan():
    x, weight, bias = inputs = leaves((6, 6), (6,), (6,))
    grads = [torch.randn(6, 6), torch.randn(6, 6).t(), torch.randn(6).expand(6, 6)]
    for chosen in ([x], [bias], inputs, [weight]) * 3:
        for grad in grads:
            results = (f(x, (6,), weight, bias) for f in (ops.layer_norm, F.layer_norm))
            assert_close(*(torch.autograd.grad(y, chosen, grad) for y in results))


def test_a_list_that_the_caller_changes_later_is_not_kept():
    Shortcut.forget_all()
    (x,), dim, grad = leaves((5, 5)), [0], torch.randn(5)
    ops.sum_squares(x, dim)
    dim[0] = 1
    assert_close(torch.autograd.grad(ops.sum_squares(x, [0]), x, grad)[0], 2 * x * grad)


def test_version_checks_and_a_second_backward():
    (x,) = leaves((3, 8))
    y = natively(ops.softmax, x)
    y.sum().backward(retain_graph=True)
    y.sum().backward()
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        y.sum().backward()
    y = ops.softmax(x).mul_(2)
    with pytest.raises(RuntimeError, match=r"modified by an inplace operation"):
        y.sum().backward()


def test_hooks_on_the_node_and_on_its_result():
    x, bias = leaves((3, 8), (8,))
    results = [natively(ops.gelu, x, bias), F.gelu(x + bias)]
    assert repr(results[0]).endswith("grad_fn=<FusedGeluBackward>)")
    for y in results:
        y.register_hook(lambda grad: grad + 1)
        y.grad_fn.register_prehook(lambda grads: (grads[0] * 3,))
        y.grad_fn.register_hook(lambda found, _: tuple(-grad for grad in found))
    assert_close(*(torch.autograd.grad(y.sum(), (x, bias)) for y in results))


def test_saved_tensor_hooks_may_change_the_layout_or_raise():
    (x,) = leaves((4, 4))
    natively(ops.gelu, x)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.t().contiguous(), torch.t):
        for _ in range(2):
            assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (ops.gelu, F.gelu)))
    hooks = torch.autograd.graph.saved_tensors_hooks
    with hooks(lambda t: {}["pack"], torch.t), pytest.raises(KeyError, match="pack"):
        ops.gelu(x)
    with hooks(torch.t, lambda t: {}["unpack"]), pytest.raises(KeyError, match="unpack"):
        ops.gelu(x).sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    def block(x, weight):
        return ops.softmax(ops.add_rms_norm(ops.gelu(x), x, 8, weight))

    Shortcut.forget_all()
    inputs, grad = leaves((3, 8), (8,)), torch.randn(3, 8)
    found = []
    for _ in range(3):
        checkpoint(block, *inputs, use_reentrant=reentrant).backward(grad)
        found.append([tensor.grad for tensor in inputs])
        inputs[0].grad = inputs[1].grad = None
    assert_close(found, [torch.autograd.grad(block(*inputs), inputs, grad)] * 3)


def test_anomaly_mode_names_the_node_and_the_line():
    (x,) = leaves((3, 8))
    natively(ops.gelu, x)
    with torch.autograd.set_detect_anomaly(True):
        y = ops.gelu(x)
        with (
            pytest.warns(UserWarning, match=r"y = ops\.gelu\(x\)"),
            pytest.raises(RuntimeError, match="'FusedGeluBackward' returned nan"),
        ):
            y.backward(torch.full_like(y, torch.nan))


def test_an_error_in_a_replayed_backward_keeps_its_type():
    (x,), labels = leaves((2, 4)), torch.tensor([0, 1])
    loss = natively(lambda x: ops.cross_entropy(x, labels), x)
    labels.data[0] = 9
    with pytest.raises(ops.ArgumentError, match="cross_entropy"):
        loss.backward()


def test_a_saved_result_is_freed_without_a_backward_pass():
    result = natively(ops.softmax, *leaves((3, 8)))
    storage = weakref.ref(result.untyped_storage())
    del result
    gc.collect()
    assert storage() is None


def test_a_long_chain_and_several_threads():
    def gradient(function, depth=3000):
        y = x = torch.linspace(-1, 1, 8).requires_grad_()
        for _ in range(depth):
            y = function(y)
        return torch.autograd.grad(y[0], x)[0]

    with ThreadPoolExecutor(3) as threads:
        found = list(threads.map(gradient, [lambda y: ops.rms_norm(y, 8)] * 3))
    assert_close(found, [gradient(lambda y: F.rms_norm(y, (8,)))] * 3, rtol=1e-3, atol=1e-4)


def test_the_profiler_links_the_two_passes():
    (x,), grad = leaves((3, 8)), torch.ones(3, 8)
    natively(ops.softmax, x)
    with profile() as recorded:
        torch.autograd.grad(ops.softmax(x), x, grad)
    numbers = {event.name: event.sequence_nr for event in recorded.events()}
    assert numbers["fused::softmax"] == numbers["FusedSoftmaxBackward"] >= 0
    assert "fused::softmax_backward" in numbers


@pytest.mark.exhaustive
def test_compiled_autograd_traces_through_the_node():
    def loss(x, weight, approximate):
        y, total = ops.add_rms_norm(ops.gelu(x, None, approximate), x, 8, weight, return_sum=True)
        return ops.sum(ops.silu_mul(ops.softmax(y), total), average=True)

    compiler = torch.compile(backend="aot_eager", fullgraph=True)
    for approximate in ("none", "tanh", "none"):
        inputs = leaves((3, 8), (8,))
        expected = torch.autograd.grad(natively(loss, *inputs, approximate), inputs)
        result = loss(*inputs, approximate)
        with torch._dynamo.compiled_autograd._enable(compiler):
            result.backward()
        assert_close([tensor.grad for tensor in inputs], list(expected), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("activation", UNARY)
@pytest.mark.parametrize("binary", BINARY)
def test_an_elementwise_result_may_be_changed_in_place(binary, activation):
    x, y = leaves((5, 43), (5, 43))
    expected = torch.autograd.grad(ELEMENTWISE.reference(x, y, binary, activation).sum(), x)
    for _ in ("taught", "planned", "replayed"):
        result = ops.elementwise(x, y, (binary, activation)).sub_(3)
        assert_close(torch.autograd.grad(result.sum(), x), expected)
