"""A malformed CSR structure is a clear error, and no kernel reads out of bounds before it."""

import pytest
import torch

from fused import ops
from fused.ops.registry import OPS

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")

ROWS, WIDTH, EACH = 5, 24, 19
ENTRIES = ROWS * EACH
# The part to spoil, the element, its new value and the message.
FAULTS = [
    (0, 0, 1, "runs from 1 to 95"),
    (0, 0, -5, "runs from -5 to 95"),
    (0, -1, 94, "runs from 0 to 94"),
    (0, -1, 2**30, f"runs from 0 to {2**30}"),
    (0, 2, 18, "element 1 is 19 and the next is 18"),
    (0, 2, -(2**31), "never fall"),
    (0, 2, 2**31 - 1, "never fall"),
    (0, 2, 2**32 + 38, "never fall"),
    (1, 0, -1, "element 0 is -1"),
    (1, 9, WIDTH, r"must lie in \[0, 24\), but element 9 is 24"),
    (1, -1, 2**31 - 1, f"element 94 is {2**31 - 1}"),
    (1, 40, 2**32 + 1, f"element 40 is {2**32 + 1}"),
    (1, 50, -(2**63), f"element 50 is {-(2**63)}"),
]


def sound_parts(index_dtype=torch.int64, dtype=torch.float32):
    offsets, columns = torch.arange(ROWS + 1) * EACH, torch.arange(EACH).repeat(ROWS)
    return offsets.to(index_dtype), columns.to(index_dtype), torch.ones(ENTRIES, dtype=dtype)


def calls(offsets, columns, values):
    """Every way into a kernel."""
    ones = values.new_ones
    for rows in (1, 20):
        x, parts = ones(rows, WIDTH), (offsets, columns, values)
        yield OPS["sparse_linear"], (x, *parts, None, "none")
        for wanted in ((True, False), (False, True)):
            yield OPS["sparse_linear_backward"], (ones(rows, ROWS), x, *parts, wanted)
    layer = (values, offsets, columns, ones(7), ones(2), 3, WIDTH, 0)
    yield OPS["hashed_linear"], (*layer, False)
    for wanted in torch.eye(4, dtype=torch.bool).tolist():
        yield OPS["hashed_linear_backward"], (ones(ROWS, 3), *layer, tuple(wanted))


def assert_each_fault_is_named(parts):
    """The faults are made behind torch's back, after a call that the engine can replay."""
    limits = torch.iinfo(parts[0].dtype)
    for op, args in calls(*parts):
        op(*args)
        for part, at, value, message in FAULTS:
            if limits.min <= value <= limits.max:
                array = parts[part].numpy()
                before, array[at] = array[at], value
                with pytest.raises(IndexError, match=message):
                    op(*args)
                array[at] = before


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_every_kernel_refuses_every_fault(anywhere, index_dtype):
    if anywhere.device != "cpu":
        pytest.skip("a device-side assertion would end CUDA for the process")
    assert_each_fault_is_named(sound_parts(index_dtype))


def test_the_host_harness_sees_assertions_and_no_bad_access(anywhere, monkeypatch):
    """Without `explain`, the error is the kernel's own complaint."""
    if anywhere.name != "cuda-host":
        pytest.skip("only there could the complaint be a bad access")
    for part, at, value, _ in FAULTS:
        parts = sound_parts()
        parts[part][at] = value
        for op, args in calls(*parts):
            monkeypatch.setattr(op, "explain", lambda *_: None)
            with pytest.raises(ops.ArgumentError, match="device-side assert"):
                op(*args)


@pytest.mark.parametrize(("part", "at", "value", "message"), FAULTS)
def test_the_references_refuse_every_fault(part, at, value, message):
    parts = sound_parts(dtype=torch.float64)
    matrix = torch.sparse_csr_tensor(*parts, (ROWS, WIDTH), check_invariants=True)
    (matrix.crow_indices(), matrix.col_indices())[part][at] = value
    ones = parts[2].new_ones
    for x in (ones(2, WIDTH), ones(0, WIDTH)):
        with pytest.raises(ops.ArgumentError, match=message):
            ops.sparse_linear(x, matrix)
    with pytest.raises(ops.ArgumentError, match=message):
        ops.hashed_linear(matrix, ones(7), 3)
    with pytest.raises(RuntimeError, match="malformed"):
        torch.vmap(lambda x: ops.sparse_linear(x, parts))(ones(2, WIDTH))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda o, c, v: (o, c[:-1], v), "vectors of one length"),
        (lambda o, c, v: (o, c, v[:, None]), "vectors of one length"),
        (lambda o, c, v: (o, c[:-1], v[:-1]), "number of values, 94"),
        (lambda o, c, v: (o, c[:0], v[:0]), "number of values, 0"),
        (lambda o, c, v: (o[:1], c, v), "no rows, but there are 95 values"),
        (lambda o, c, v: (o[:0], c, v), r"shape \(rows \+ 1,\)"),
        (lambda o, c, v: (o.int(), c, v), "both be int32 or both int64"),
        (lambda o, c, v: (o.short(), c.short(), v), "both be int32 or both int64"),
    ],
)
def test_parts_that_do_not_fit_together(spoil, message):
    parts = spoil(*sound_parts())
    with pytest.raises(ops.ArgumentError, match=message):
        ops.sparse_linear(torch.ones(2, WIDTH), parts)
    with pytest.raises(ops.ArgumentError, match=message):
        ops.hashed_linear(parts, torch.ones(7), 3)


def test_a_compiled_function_may_pass_a_sparse_tensor():
    def both(x, matrix):
        return ops.sparse_linear(x + 1, matrix) * 2, ops.hashed_linear(matrix, x[0], 3) * 2

    matrix = torch.sparse_csr_tensor(*sound_parts(), (ROWS, WIDTH), check_invariants=True)
    x = torch.randn(2, WIDTH)
    torch.testing.assert_close(torch.compile(both, backend="eager")(x, matrix), both(x, matrix))


def test_offsets_for_another_number_of_rows():
    matrix = torch.sparse_csr_tensor(*sound_parts(), (ROWS + 1, WIDTH), check_invariants=False)
    with pytest.raises(IndexError, match="must have 7 elements, but has 6"):
        ops.sparse_linear(torch.ones(WIDTH), matrix)
