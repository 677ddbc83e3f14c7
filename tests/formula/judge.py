"""Compares a kernel with its function, in float64 and as eager torch runs it."""

import torch

import fused
from tests.ops.oracle import as_tuple, largest, map_floats

# As for the ops, but a formula is many of them.
ULPS = {torch.float32: 16, torch.bfloat16: 1, torch.float16: 1}


def run(function, args, grads=None, seed=0):
    """The results, then the gradient of each floating-point argument, and the `grads` used."""
    args = map_floats(lambda x: x.detach().requires_grad_(), args)
    results = as_tuple(function(*args))
    generator = torch.Generator().manual_seed(seed)
    if grads is None:
        grads = [torch.randn(r.shape, generator=generator).to(r.device, r.dtype) for r in results]
    pairs = [(r, g.to(r.dtype)) for r, g in zip(results, grads, strict=True) if r.requires_grad]
    varied = [x for x in args if torch.is_tensor(x) and x.requires_grad]
    found = [None] * len(varied)
    if pairs:
        outputs, given = zip(*pairs, strict=True)
        found = torch.autograd.grad(outputs, varied, given, allow_unused=True)
    found = [torch.zeros_like(x) if g is None else g for x, g in zip(varied, found, strict=True)]
    return [*(result.detach() for result in results), *found], grads


def assert_right(function, *args, kernel=None):
    """Within a few times eager's error of float64, and a few units in the last place."""
    eager, grads = run(function, args)
    ours, _ = run(kernel or fused.kernel(function), args, grads)
    wide = map_floats(torch.Tensor.double, args)
    exact, _ = run(function, wide, grads)
    noise = torch.Generator().manual_seed(1)

    def nudged(x):
        steps = torch.randn(x.shape, generator=noise, dtype=torch.float64).to(x.device)
        return x.double() * (1 + 2.0**-23 * steps)

    # Terms that cancel leave a result that is small beside its rounding errors.
    moved = [run(function, map_floats(nudged, wide), map_floats(nudged, grads))[0] for _ in "abc"]
    assert len(ours) == len(eager)
    for k, (got, theirs, truth) in enumerate(zip(ours, eager, exact, strict=True)):
        assert (got.shape, got.dtype) == (theirs.shape, theirs.dtype), f"tensor {k}"
        if not got.is_floating_point():
            assert torch.equal(got, theirs), f"tensor {k}"
            continue
        assert torch.equal(got.isfinite(), truth.to(got.dtype).isfinite()), f"tensor {k}"
        allowed = ULPS[got.dtype] * torch.finfo(got.dtype).eps * max(largest(truth), 1e-3)
        allowed += 4 * max(largest(each[k] - truth) for each in moved)
        if got.dtype == torch.float32:
            allowed += 4 * largest(theirs - truth)
        assert largest(got - truth) <= allowed, f"tensor {k}: {largest(got - truth)} > {allowed}"
    return ours
