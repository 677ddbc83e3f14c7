"""Seeded random torch functions, as source, with arguments for them."""

import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F

# All stay finite and moderate on moderate values.
UNARY = [
    *(f"torch.{name}({{}})" for name in ("sin", "cos", "tanh", "sigmoid", "erf", "abs", "neg")),
    *(
        f"F.{name}({{}})"
        for name in ("relu", "silu", "gelu", "softplus", "elu", "hardtanh", "mish")
    ),
    *("{}.clamp(-1, 2)", "{}.clamp(max=1).exp()", "({}.abs() + 1).log()", "{}.abs().log1p()"),
    *("({}.square() + 1).rsqrt()", "({}.abs() + 0.5) ** 0.7", "{}.tanh() ** 3", "1 - {} * 0.5"),
    "{}.detach()",
]
# These give the same bits as torch, and so meet the same ties.
EXACT_UNARY = ["F.relu({})", "{}.abs()", "-{}", "{}.clamp(-1, 2)", "F.hardtanh({})", "{} * 0.5"]
BINARY = [
    *("{} + {}", "{} - {}", "{} * {}", "torch.maximum({}, {})", "torch.minimum({}, {})"),
    *("torch.where(mask, {}, {})", "torch.where({0} > {1}, {0} * 2, {1})"),
]
INEXACT_BINARY = ["{} / ({}.abs() + 1)", "torch.lerp({}, {}, 0.25)"]
EXACT_ROWS = [f"{{}}.{name}(-1, keepdim=True)" for name in ("sum", "amax", "amin")]
EXACT_ROWS += ["{}.max(-1, keepdim=True).values", "{}.sum(-1)[..., None]"]
ROWS = [
    *("{}.mean(-1, keepdim=True)", "{}.var(-1, keepdim=True, correction=0)", "{}.softmax(-1)"),
    *("{}.log_softmax(-1)", "{}.logsumexp(-1, keepdim=True)", "{}.norm(dim=-1, keepdim=True)"),
]
# Each keeps the width, which is even.
SLICES = [
    "torch.cat([-{0}[..., half:], {0}[..., :half]], -1)",
    "torch.cat([{0}[..., :1], {0}[..., 1:] - {0}[..., :-1]], -1)",
    "torch.stack([{0}[..., 1::2], {0}[..., ::2] * 2], -1).flatten(-2)",
    "torch.cat([{0}[..., ::2], {0}[..., 1::2]], -1)",
    "{0}.chunk(2, -1)[1].repeat_interleave(2, -1)",
    "{0}.roll(3, -1)",
    "{0} * {0}[..., 1:2]",
]


@dataclass(frozen=True)
class RandomFormula:
    source: str
    function: object
    shapes: list  # of x, y, z and the mask
    seed: int

    def arguments(self, dtype=torch.float32, values=None, device="cpu"):
        """`values` are all that an element may be. Some tensors come as strided views."""
        generator, layouts = torch.Generator().manual_seed(self.seed), random.Random(self.seed)

        def make(shape):
            order = layouts.sample(range(len(shape)), len(shape))
            order = order if layouts.random() < 0.25 else sorted(order)
            stored = [shape[axis] for axis in order]
            if values is None:
                x = torch.randn(stored, generator=generator)
            else:
                x = torch.tensor(values)[torch.randint(len(values), stored, generator=generator)]
            return x.to(device, dtype).permute([order.index(axis) for axis in range(len(shape))])

        *floats, mask = map(make, self.shapes)
        return (*floats, mask > 0)


def random_formula(seed, exact=False):
    rng = random.Random(seed)
    kind = rng.choice(["elementwise", "rows", "slices", "both"])
    has_slices = kind in ("slices", "both")
    width = rng.choice([4, 6, 18, 66, 130] if has_slices else [1, 3, 7, 16, 33, 129])
    full = [rng.choice([1, 2, 3, 5, 17]) for _ in range(rng.randint(0, 3))] + [width]
    full[:-1] = full[:-1] if torch.Size(full).numel() < 6000 else [2] * (len(full) - 1)

    def broadcast():
        shape = [size if rng.random() < 0.6 else 1 for size in full]
        return shape[rng.choice([0, 0, rng.randint(0, len(shape))]) :]

    # Without a row, even the first operand may be broadcast.
    shapes = [broadcast() if kind == "elementwise" else full, *(broadcast() for _ in range(3))]
    pools = [EXACT_UNARY + UNARY * (not exact), BINARY + INEXACT_BINARY * (not exact)]
    names, lines = ["x", "y", "z"], [f"half = {width // 2}"]
    for step in range(rng.randint(3, 8)):
        first, second = rng.choice(names[-2:]), rng.choice(names)
        text = rng.choice(rng.choice(pools)).format(first, second)
        if kind != "elementwise" and (step == 1 or rng.random() < 0.35):
            rows = EXACT_ROWS + ROWS * (not exact)
            pool = {"rows": rows, "slices": SLICES, "both": rng.choice([rows, SLICES])}[kind]
            lines.append(f"row = x + {first}")
            text = rng.choice(BINARY[:3]).format(rng.choice(pool).format("row"), second)
        names.append(f"v{step}")
        lines.append(f"v{step} = {text}")
    results = [f"{names[-1]} * x + y", *rng.sample(names[3:-1], rng.randint(0, 2))]
    body = "\n    ".join([*lines, f"return {', '.join(results)}"])
    source, namespace = f"def formula(x, y, z, mask):\n    {body}\n", {"torch": torch, "F": F}
    exec(source, namespace)
    return RandomFormula(source, namespace["formula"], shapes, seed)
