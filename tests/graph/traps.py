"""Tiny eval-mode modules that look fusable and hide a trap.

CASES: name -> function returning (module, tuple_of_inputs). Every call gives a fresh,
identically seeded pair, so call it once for eager and once for the optimiser. Do not
clone() the inputs instead: that loses the strides and offsets that some cases test.

Names starting with "ok_" are ordinary models: they should fuse, and stay right.
The others may be fused, partly fused or left alone, as long as the result is right.

Each module's wrong() method imitates the faulty fusion. forward() never calls it; it
only shows that the case tells right from wrong.
judge(name, optimise) applies the pass/fail rule to an optimiser.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn, randn

CASES = {}
H = 16
INF = float("inf")


def case(name):
    def register(cls):
        def build():
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(sum(name.encode()))
                module = cls().eval()
                return module, tuple(module.inputs())

        CASES[name] = build
        return cls

    return register


def gain(*shape):
    """Random scale, 0.5 to 1.5 in size, of either sign."""
    return nn.Parameter((torch.rand(shape) + 0.5) * randn(shape).sign())


def shift(*shape):
    return nn.Parameter(randn(shape))


def layer_norm(*shape, eps=1e-5, bias=True):
    ln = nn.LayerNorm(shape, eps=eps, bias=bias)
    ln.weight = gain(*shape)
    if bias:
        ln.bias = shift(*shape)
    return ln


def linear(n_in, n_out, bias=True):
    lin = nn.Linear(n_in, n_out, bias=bias)
    lin.weight = nn.Parameter(randn(n_out, n_in) / math.sqrt(n_in))
    if bias:
        lin.bias = shift(n_out)
    return lin


def as_dense(x, offset=None):
    """What a kernel reads when it takes x to be contiguous."""
    return x.as_strided(x.shape, torch.empty(x.shape).stride(), offset)


class Block(nn.Module):
    """The usual parts, all H wide. A case uses the ones it needs."""

    def __init__(self):
        super().__init__()
        self.ln, self.lin = layer_norm(H), linear(H, H)
        self.w, self.b = gain(H), shift(H)

    def inputs(self):
        return randn(3, 3, H), randn(3, 3, H)


class Unary(Block):
    def inputs(self):
        return (randn(3, 3, H),)


# ---------------------------------------------------------------- numerical


@case("ok_add_ln_large_mean")
class LargeMean(Block):
    # Mean 1000, spread 1: E[x^2] - E[x]^2 cancels in float32.
    def inputs(self):
        return randn(8, H) + 1000, randn(8, H) * 0.25

    def forward(self, x, r):
        return self.ln(x + r)

    def wrong(self, x, r):
        s = x + r
        m = s.mean(-1, keepdim=True)
        v = (s * s).mean(-1, keepdim=True) - m * m
        return (s - m) * torch.rsqrt(v + 1e-5) * self.ln.weight + self.ln.bias


@case("ok_rms_fp16_large_values")
class HalfOverflow(nn.Module):
    # float16 values near 500: squares overflow unless the float32 upcast is kept.
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(gain(64).detach().half())

    def inputs(self):
        return ((randn(4, 64) * 500).half(),)

    def forward(self, x):
        f = x.float()
        f = f * torch.rsqrt(f.pow(2).mean(-1, keepdim=True) + 1e-6)
        return self.w * f.to(x.dtype)

    def wrong(self, x):
        return self.w * x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)


@case("ok_bias_gelu_large_inputs")
class GeluTails(Block):
    # |x| up to 100: tanh built from a ratio of exponentials turns into inf / inf.
    def inputs(self):
        return (torch.linspace(-100, 100, 4 * H).reshape(4, H),)

    def forward(self, x):
        return F.gelu(x + self.b, approximate="tanh"), F.gelu(x - self.b)

    def wrong(self, x):
        s = x + self.b
        e = torch.exp(2 * math.sqrt(2 / math.pi) * (s + 0.044715 * s**3))
        return 0.5 * s * (1 + (e - 1) / (e + 1)), F.gelu(x - self.b)


@case("ok_add_relu_nan_inf")
class ReluNan(nn.Module):
    # relu keeps NaN (also inf + -inf); a SIMD max or fmaxf gives 0. Placed in body and tail.
    def inputs(self):
        x, y = randn(2, 19), randn(19)
        x[0, 1] = x[1, 18] = math.nan
        x[0, 4], x[0, 5], y[5] = INF, INF, -INF
        return x, y

    def forward(self, x, y):
        return torch.relu(x + y)

    def wrong(self, x, y):
        return torch.fmax(x + y, torch.zeros(()))


@case("ok_sum_bf16_long_rows")
class LongSum(nn.Module):
    # 16384 bfloat16 terms just under 1: bfloat16 accumulators stop growing at a few hundred.
    def inputs(self):
        return ((torch.rand(2, 16384) / 2 + 0.5).bfloat16(),)

    def forward(self, x):
        return x.sum(-1), (x * x).sum(-1)

    def wrong(self, x):  # 8 lanes, each kept in bfloat16
        return tuple(sum(t.view(2, -1, 8).unbind(1)).sum(-1) for t in (x, x * x))


@case("ok_eps_differs_per_norm")
class Epsilons(Block):
    # Tiny inputs, three eps values: 1e-12, 1e-3 and rms_norm's None (float32 machine epsilon).
    def __init__(self):
        super().__init__()
        self.fine, self.coarse = layer_norm(H, eps=1e-12), layer_norm(H, eps=1e-3)

    def inputs(self):
        return randn(4, H) * 1e-3, randn(4, H) * 1e-3

    def forward(self, x, r):
        return self.fine(x + r), self.coarse(x - r), F.rms_norm(x, (H,), self.w)

    def wrong(self, x, r):
        a = F.layer_norm(x + r, (H,), self.fine.weight, self.fine.bias)
        b = F.layer_norm(x - r, (H,), self.coarse.weight, self.coarse.bias)
        return a, b, F.rms_norm(x, (H,), self.w, 1e-6)


# ------------------------------------------------------------ shape, stride


@case("ok_gelu_on_chunk")
class Chunked(Block):
    # Gated MLP: both halves of chunk() have a row stride of twice their width.
    def inputs(self):
        return (randn(4, 2 * H),)

    def forward(self, x):
        a, gate = x.chunk(2, -1)
        return F.gelu(a + self.b) * gate

    def wrong(self, x):
        a, gate = x.chunk(2, -1)
        return F.gelu(as_dense(a) + self.b) * gate


@case("residual_broadcast_middle_axis")
class BroadcastResidual(Block):
    # Residual is (B, 1, H) with B == S: indexing it by "row modulo its rows" picks the wrong one.
    def inputs(self):
        return randn(3, 3, H), randn(3, 1, H)

    def forward(self, x, r):
        return self.ln(r + x)

    def wrong(self, x, r):
        return self.ln(x + r.view(1, 3, H))


@case("bias_gelu_column_bias")
class ColumnBias(Block):
    # The bias has H elements but shape (H, 1), on a square input: it runs down the rows.
    def __init__(self):
        super().__init__()
        self.b = shift(H, 1)

    def inputs(self):
        return (randn(2, H, H),)

    def forward(self, x):
        return F.gelu(x + self.b)

    def wrong(self, x):
        return F.gelu(x + self.b.flatten())


@case("empty_batch")
class Empty(Block):
    # Zero rows: no division by the row count, no empty launch, and an empty sum is 0.
    def inputs(self):
        return randn(0, 3, H), randn(0, 3, H)

    def forward(self, x, r):
        y = self.ln(self.lin(x) + r)
        return y, F.gelu(x + self.b).softmax(-1), (y * y).sum(0)

    def wrong(self, x, r):  # returns early and leaves the reduction's output unwritten
        return x.clone(), x.clone(), torch.full((3, H), 7.0)


@case("ok_odd_widths")
class OddWidths(nn.Module):
    # Widths 1, 7, 33 and 781: vector tails, and rows that start off a vector boundary.
    def __init__(self):
        super().__init__()
        self.lns = nn.ModuleList(layer_norm(n) for n in (1, 7, 33, 781))

    def inputs(self):
        return [randn(3, n) * 2 + 1 for n in (1, 7, 33, 781)]

    def forward(self, a, b, c, d):
        out = []
        for ln, x in zip(self.lns, (a, b, c, d), strict=True):
            out += [ln(x), F.gelu(x + ln.bias), x.softmax(-1), (x * x).sum(-1)]
        return tuple(out)

    def wrong(self, *xs):  # statistics include the zero padding of the last vector
        out = list(self(*xs))
        for i, (ln, x) in enumerate(zip(self.lns, xs, strict=True)):
            p = F.pad(x, (0, -x.shape[-1] % 8))
            y = F.layer_norm(p, p.shape[-1:])[:, : x.shape[-1]]
            out[4 * i] = y * ln.weight + ln.bias
        return tuple(out)


@case("ok_ln_two_axes_partial_affine")
class PartialAffine(Block):
    # One norm spans two axes and has only a weight; the other has only a bias.
    def __init__(self):
        super().__init__()
        self.ln = layer_norm(3, H, bias=False)

    def forward(self, x, r):
        return self.ln(x + r), F.layer_norm(x, (H,), None, self.b)

    def wrong(self, x, r):
        return F.layer_norm(x + r, (H,)) * self.ln.weight, F.layer_norm(x, (H,))


# ---------------------------------------------------- pattern false matches


@case("ok_handwritten_gelu_and_ln")
class Handwritten(Unary):
    # True erf-gelu, tanh-gelu and layer norm, spelled out with operands in unusual orders.
    def forward(self, x):
        a = (torch.erf(x * math.sqrt(0.5)) + 1) * (x * 0.5)
        b = x * (0.5 * (1 + torch.tanh((0.044715 * x**3 + x) * math.sqrt(2 / math.pi))))
        d = x - x.mean(-1, keepdim=True)
        n = d / torch.sqrt(1e-5 + d.pow(2).mean(-1, keepdim=True))
        return a * 100, b * 100, self.b + self.w * n  # x100 makes erf and tanh tell apart

    def wrong(self, x):
        a, b = F.gelu(x, approximate="tanh"), F.gelu(x)
        return a * 100, b * 100, F.layer_norm(x, (H,), self.b, self.w)


@case("gelu_wrong_constants")
class GeluConstants(Unary):
    # Shaped like gelu, but with 1.5 for sqrt(2), and 0.44715 for 0.044715.
    def forward(self, x):
        a = 0.5 * x * (1 + torch.erf(x / 1.5))
        b = 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.44715 * x**3)))
        return a * 10, b

    def wrong(self, x):
        return F.gelu(x) * 10, F.gelu(x, approximate="tanh")


@case("pattern_mixes_two_tensors")
class TwoTensors(Block):
    # gelu, rms_norm and sum-of-squares look-alikes in which one "x" is another tensor.
    def forward(self, x, y):
        g = 0.5 * x * (1 + torch.erf(y / math.sqrt(2)))
        n = x * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6) * self.w
        return g, n, (x * y).sum(-1)

    def wrong(self, x, y):
        return F.gelu(x), F.rms_norm(x, (H,), self.w, 1e-6), (x * x).sum(-1)


@case("reductions_over_other_axis")
class OtherAxis(Block):
    # Norm, softmax and sum of squares over axis 1 of a square input, so all shapes still fit.
    def inputs(self):
        return (randn(2, H, H),)

    def forward(self, x):
        d = x - x.mean(1, keepdim=True)
        n = d / torch.sqrt(d.pow(2).mean(1, keepdim=True) + 1e-5)
        return n * self.w + self.b, x.softmax(1), x.pow(2).sum(1)

    def wrong(self, x):
        return F.layer_norm(x, (H,), self.w, self.b), x.softmax(-1), x.pow(2).sum(-1)


@case("ln_unbiased_variance")
class Unbiased(Unary):
    # var() divides by N - 1 unless told otherwise; layer_norm divides by N.
    def forward(self, x):
        d = x - x.mean(-1, keepdim=True)
        return d / torch.sqrt(x.var(-1, keepdim=True) + 1e-5) * self.w + self.b

    def wrong(self, x):
        return F.layer_norm(x, (H,), self.w, self.b)


@case("norm_scale_is_not_a_plain_weight")
class OddScale(Block):
    # The scale is per-sample in the layer norm, and 1 + weight in the rms norm.
    def inputs(self):
        return randn(3, 3, H), randn(3, 1, H)

    def forward(self, x, scale):
        a = F.layer_norm(x, (H,)) * scale + self.b
        return a, x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + self.w)

    def wrong(self, x, scale):
        return F.layer_norm(x, (H,), scale[0, 0], self.b), F.rms_norm(x, (H,), self.w, 1e-6)


@case("add_with_alpha")
class Alpha(Block):
    # alpha scales the second operand only, so the add neither commutes nor is a plain add.
    def forward(self, x, r):
        a = self.ln(torch.add(r, self.lin(x), alpha=0.5))
        return a, F.gelu(torch.add(x, self.b, alpha=-2)), torch.sub(x, r, alpha=3).relu()

    def wrong(self, x, r):
        return self.ln(r + self.lin(x)), F.gelu(x + self.b), (x - r).relu()


@case("binary_operand_order_and_scalars")
class Operands(Block):
    # Broadcast operand on the left of sub, a Python scalar operand, and div that rounds down.
    def inputs(self):
        return randn(3, 3, H), torch.rand(3, 1, 1) + 0.5

    def forward(self, x, y):
        q = torch.div(x, y, rounding_mode="floor")
        return torch.sigmoid(self.b - x), torch.relu(1 - x), torch.tanh(q)

    def wrong(self, x, y):
        return torch.sigmoid(x - self.b), torch.relu(x - 1), torch.tanh(x / y)


@case("intermediates_used_elsewhere")
class Reused(Block):
    # The linear's output is returned, and the sum also feeds the next residual add.
    def forward(self, x, r):
        h = self.lin(x)
        s = h + r
        return F.gelu(self.ln(s)) + s, h

    def wrong(self, x, r):  # the fused op works in place on the linear's buffer
        h = self.lin(x)
        h.copy_(self.ln(h + r))
        return F.gelu(h) + h, h


@case("operand_mutated_inside_pattern")
class MutatedOperand(Block):
    # x changes through a view after the add and before the norm; a late fused op sees the new x.
    def forward(self, x, r):
        s = x + r
        x[..., :4].mul_(-3)
        return self.ln(s)

    def wrong(self, x, r):
        x[..., :4].mul_(-3)
        return self.ln(x + r)


@case("inplace_residual_on_input")
class InplaceResidual(Block):
    # += writes into the caller's tensor: the output can be right while the input is left stale.
    def forward(self, x, r):
        r += self.lin(x)
        return self.ln(r)

    def wrong(self, x, r):
        return self.ln(r + self.lin(x))


@case("dtype_promotion")
class Promotion(Block):
    # bfloat16 + float32 is added in float32, and an int32 sum is returned as int64.
    def inputs(self):
        big = torch.randint(2**29, 2**30, (2, H), dtype=torch.int32)
        return randn(4, H).bfloat16(), randn(4, H) + 100, big

    def forward(self, x, r, n):
        return self.ln(x + r), n.sum(-1)

    def wrong(self, x, r, n):
        return self.ln((x + r.to(x.dtype)).float()), n.sum(-1, dtype=torch.int32).long()


# ------------------------------------------------ memory planner, pre-packing


@case("view_outlives_its_base")
class LongView(Block):
    # Only a view keeps the first result alive while later buffers of the same size come and go.
    def forward(self, x, r):
        keep = F.gelu(x + self.b).transpose(0, 1)[1]
        y = self.ln(self.lin(self.ln(x + r)) + r)
        return y + keep, keep

    def wrong(self, x, r):
        slot = F.gelu(x + self.b)
        keep = slot.transpose(0, 1)[1]
        slot.copy_(self.ln(x + r))
        return self.ln(self.lin(slot) + r) + keep, keep


@case("reshape_aliases_the_input")
class AliasedInput(Unary):
    # reshape() and contiguous() return the caller's memory here, so it is not free for reuse.
    def forward(self, x):
        return self.ln(F.gelu(x.reshape(-1, H).contiguous() + self.b))

    def wrong(self, x):
        t = x.reshape(-1, H)
        return self.ln(t.copy_(F.gelu(t + self.b)))


# ------------------------------------------------------------------ judging

# (atol, rtol). The half types get a few units in the last place; integers are exact.
TOLERANCE = {
    torch.float32: (1e-3, 1e-5),
    torch.float16: (4e-3, 4e-3),
    torch.bfloat16: (2e-2, 2e-2),
}


def _tuple(out):
    return tuple(out) if isinstance(out, (tuple, list)) else (out,)


def _compare(what, got, want):
    assert len(got) == len(want), f"{what}: {len(got)} tensors, expected {len(want)}"
    for i, (g, w) in enumerate(zip(got, want, strict=True)):
        atol, rtol = TOLERANCE.get(w.dtype, (0, 0))
        torch.testing.assert_close(
            g, w, atol=atol, rtol=rtol, equal_nan=True, msg=lambda m, i=i: f"{what} {i}: {m}"
        )


def judge(name, optimise):
    """Raise unless optimise(module, example_inputs) gives a callable that behaves like eager.

    Makes three calls with different values and compares only at the end, which also
    catches outputs that a later call overwrites. optimise must not advance module state.
    """
    eager = CASES[name]()[0]
    with torch.no_grad():
        fast = optimise(*CASES[name]())
        calls = []
        for step in range(3):
            ours, theirs = CASES[name]()[1], CASES[name]()[1]
            for x in (ours[0], theirs[0]):  # new values, same strides and offset
                x.copy_(x.roll(step, -1))
            calls.append((_tuple(fast(*ours)), _tuple(eager(*theirs)), ours, theirs))
    for step, (got, want, ours, theirs) in enumerate(calls):
        _compare(f"{name}, call {step}, output", got, want)
        _compare(f"{name}, call {step}, input", ours, theirs)
