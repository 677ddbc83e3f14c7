"""What is particular to sparse_linear. The contract test covers the rest."""

import importlib

import pytest
import torch
import torch.nn.functional as F

import fused
from fused import ops
from fused.ops.elementwise import UNARY
from fused.ops.sparse_linear import ACTIVATIONS

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")


def pruned(outputs=37, inputs=50, density=0.2):
    torch.manual_seed(0)
    return torch.randn(outputs, inputs) * (torch.rand(outputs, inputs) < density)


@pytest.mark.parametrize("shape", [(50,), (2, 50), (3, 7, 50), (0, 50)], ids=str)
@pytest.mark.parametrize("density", [0, 0.2, 1])
def test_values_and_gradients_are_those_of_dense_linear(shape, density):
    dense = pruned(density=density).requires_grad_()
    weight = dense.detach().to_sparse_csr().requires_grad_()
    x, bias = torch.randn(shape, requires_grad=True), torch.randn(37, requires_grad=True)
    grad = torch.randn(*shape[:-1], 37)
    with ops.require_kernels():
        result = ops.sparse_linear(x, weight, bias)
        grad_weight, *ours = torch.autograd.grad(result, [weight, x, bias], grad)
    expected = F.linear(x, dense, bias)
    grad_dense, *theirs = torch.autograd.grad(expected, [dense, x, bias], grad)
    torch.testing.assert_close((result, ours), (expected, theirs))
    assert grad_weight.layout == torch.sparse_csr
    torch.testing.assert_close(grad_weight.to_dense(), grad_dense * (dense != 0))


@pytest.mark.parametrize("activation", ACTIVATIONS[1:])
def test_each_activation(anywhere, activation):
    dense, bias = pruned().to(anywhere.device), torch.randn(37).to(anywhere.device)
    for rows in (1, 20):
        x = torch.randn(rows, 50).to(anywhere.device)
        expected = UNARY[activation](F.linear(x, dense, bias), 1.0)
        result = ops.sparse_linear(x, dense.to_sparse_csr(), bias, activation)
        torch.testing.assert_close(result, expected)


@pytest.mark.parametrize("rows", [*range(1, 140, 16), 300])
@pytest.mark.parametrize(("outputs", "inputs", "density"), [(150, 700, 0.5), (40, 9000, 0.01)])
def test_every_size_of_tile_with_rows_of_very_different_lengths(
    rows, outputs, inputs, density, threads
):
    dense = pruned(outputs, inputs, density * torch.linspace(2, 0, outputs)[:, None] ** 2)
    weight = dense.to_sparse_csr().requires_grad_()
    x, grad = torch.randn(rows, inputs, requires_grad=True), torch.randn(rows, outputs)
    found = []
    for count in (1, 3):
        threads(count)
        result = ops.sparse_linear(x, weight)
        grad_x, grad_weight = torch.autograd.grad(result, [x, weight], grad)
        found.append((result, grad_x, grad_weight.values()))
    torch.testing.assert_close(found[0], found[1], rtol=0, atol=0)
    expected = (x @ dense.T, grad @ dense, (grad.T @ x)[dense != 0])
    torch.testing.assert_close(found[0], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("density", [0.02, 0.08, 0.15, 0.2, 0.4, 1])
def test_one_row_at_densities_that_fit_each_window_and_overflow_it(anywhere, density):
    dense, x = pruned(21, 1001, density).to(anywhere.device), torch.randn(1001).to(anywhere.device)
    dense[3, 300:700] = 0
    result = ops.sparse_linear(x, dense.to_sparse_csr())
    torch.testing.assert_close(result, dense @ x, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("rows", [1, 5])
def test_columns_may_repeat_and_come_in_any_order(rows):
    parts = (torch.tensor([0, 3]), torch.tensor([2, 0, 2]), torch.tensor([1.0, 10.0, 100.0]))
    x = torch.tensor([1.0, torch.nan, 2.0]).expand(rows, 3)
    assert ops.sparse_linear(x, parts).tolist() == [[212.0]] * rows


def test_an_edited_weight_is_read_anew():
    weight, x = pruned().to_sparse_csr(), torch.randn(4, 50)
    ops.sparse_linear(x, weight)
    weight.values().numpy()[:] *= 2
    weight.col_indices().numpy()[:] = 49 - weight.col_indices().numpy()
    torch.testing.assert_close(ops.sparse_linear(x, weight), 2 * x @ pruned().flip(1).T)


def test_autocast_narrows_as_for_dense_linear():
    dense, bias, x = pruned(), torch.randn(37), torch.randn(4, 50)
    with torch.autocast("cpu", torch.bfloat16), ops.require_kernels():
        result, expected = (
            ops.sparse_linear(x, dense.to_sparse_csr(), bias),
            F.linear(x, dense, bias),
        )
    torch.testing.assert_close(result, expected)


def test_the_reference_takes_many_rows_in_batches(monkeypatch):
    module = importlib.import_module("fused.ops.sparse_linear")
    monkeypatch.setattr(module, "_PRODUCTS_AT_ONCE", 1000)
    dense, x = pruned().double(), torch.randn(3, 5, 50).double()
    torch.testing.assert_close(ops.sparse_linear(x, dense.to_sparse_csr()), x @ dense.T)


@pytest.mark.parametrize("layout", [torch.strided, torch.sparse_csr], ids=["dense", "csr"])
def test_a_module_from_a_weight_owns_a_copy(layout):
    dense, bias, x = pruned(), torch.randn(37), torch.randn(4, 50)
    weight = dense.clone() if layout == torch.strided else dense.to_sparse_csr()
    layer = ops.SparseLinear.from_weight(weight, bias, "relu")
    weight.mul_(0)
    torch.testing.assert_close(layer(x), F.linear(x, dense, bias).relu())
    assert torch.equal(layer.weight.to_dense(), dense)


def test_a_module_trains_and_its_state_dict_carries_the_pattern():
    torch.manual_seed(0)
    teacher, student = (ops.SparseLinear(30, 7, density=0.25) for _ in range(2))
    assert len(teacher.values) == round(30 * 7 / 4)
    torch.sparse_csr_tensor(
        teacher.crow_indices, teacher.col_indices, teacher.values, (7, 30), check_invariants=True
    )
    student.load_state_dict(teacher.state_dict())
    student.reset_parameters()
    optimiser, x = torch.optim.Adam(student.parameters(), lr=0.05), torch.randn(64, 30)
    for _ in range(150):
        optimiser.zero_grad()
        F.mse_loss(student(x), teacher(x).detach()).backward()
        optimiser.step()
    torch.testing.assert_close(student.values, teacher.values, rtol=0, atol=0.01)


def test_a_module_exports_with_any_number_of_rows():
    layer, dynamic = ops.SparseLinear(30, 7, 0.25, activation="gelu"), ({0: torch.export.Dim("n")},)
    exported = torch.export.export(layer, (torch.randn(3, 30),), dynamic_shapes=dynamic).module()
    x = torch.randn(9, 30)
    torch.testing.assert_close(exported(x), layer(x))


@pytest.mark.filterwarnings("error:the original model ran instead")
def test_an_optimised_module_serves_one_row_too():
    model = torch.nn.Sequential(ops.SparseLinear(30, 7, 0.25, activation="gelu")).eval()
    x = torch.randn(4, 30)
    optimised = fused.optimize(model, (x,))
    for rows in (x, x[:1]):
        torch.testing.assert_close(optimised(rows), model(rows))


def test_a_module_refuses_an_index_that_int32_would_hide():
    weight = pruned().to_sparse_csr()
    weight.col_indices()[0] += 2**32
    with pytest.raises(IndexError, match="col_indices must lie"):
        ops.SparseLinear.from_weight(weight)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: {"weight": w.to_dense()}, "convert it with .to_sparse_csr"),
        (lambda w: {"weight": w.to_sparse_csc()}, "but is torch.sparse_csc"),
        (lambda w: {"weight": torch.ones(2, 3, 50).to_sparse_csr()}, "must be a matrix"),
        (lambda w: {"x": torch.ones(4, 51)}, "weight has 50 columns"),
        (lambda w: {"x": torch.ones(())}, "weight has 50 columns"),
        (lambda w: {"bias": torch.ones(36)}, r"bias has shape \(36,\), but weight has 37 rows"),
        (lambda w: {"activation": torch.relu}, "activation must be None or one of"),
        (lambda w: {"activation": "scale"}, "activation must be None or one of"),
    ],
)
def test_wrong_arguments(change, message):
    weight = pruned().to_sparse_csr()
    with pytest.raises(ops.ArgumentError, match=message):
        ops.sparse_linear(**{"x": torch.ones(4, 50), "weight": weight} | change(weight))
