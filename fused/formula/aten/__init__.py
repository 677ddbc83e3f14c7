"""Torch's arithmetic in the primitives, spelled so that corners and their gradients are torch's.

Each function stands for an op, and is given expressions for tensors. A user's scalar goes
through `number`, and so reaches the kernel as an argument: another value needs no other build.
"""

from collections.abc import Callable
from typing import Any

from fused.formula import shaping
from fused.formula.aten.activations import ACTIVATIONS, glu
from fused.formula.aten.arithmetic import ARITHMETIC
from fused.formula.aten.basics import detach as detach
from fused.formula.aten.basics import number as number
from fused.formula.aten.basics import truth as truth
from fused.formula.aten.losses import LOSSES
from fused.formula.aten.reductions import REDUCTIONS, layer_norm, rms_norm

ELEMENTWISE = ARITHMETIC | ACTIVATIONS
ALONG_ROWS = REDUCTIONS | LOSSES
# Their results have the first argument's type, and their arguments name its sizes.
SIZED: dict[str, Callable[..., Any]] = {
    "native_layer_norm": layer_norm,
    "_fused_rms_norm": rms_norm,
    "glu": glu,
    "constant_pad_nd": lambda x, margins, value=0: shaping.padded(x, margins, number(value)),
}
# These compare with or store their scalars, which torch first rounds to the tensor's type.
ROUNDS_SCALARS = frozenset(
    {"lt", "le", "gt", "ge", "eq", "ne", "clamp", "clamp_min", "clamp_max", "hardtanh", "threshold"}
    | {"fill"}
)
