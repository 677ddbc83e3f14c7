"""The patterns that become fused ops, and the order in which they are looked for.

`gelu`, `layer_norm`, `rms_norm`, `softmax`, `cross_entropy`, `drop_mean_and_rstd`
    torch's own ops.
`handwritten_gelu`, `handwritten_silu`, `handwritten_norm`, `handwritten_softmax`
    Those functions spelled out in simpler ops.
`norm_weight`, `norm_bias`
    A scale or shift after a norm.
`float32_round_trip`
    Casts from half to float32 and back around a norm or GELU.
`add_layer_norm`, `add_rms_norm`, `linear_add_layer_norm`
    A residual add and a norm, with any linear layer before them.
`bias_gelu`, `silu_mul`, `elementwise`
    An activation next to a bias, an add or a multiply.
`sum_squares`
    The sum or mean of a square.

GELU and the norms are matched as polynomials, so order and grouping make no difference. GELU's
constants may be as short as 1.414, 0.7978 and 0.0447, each of which moves it by under 5e-5. A rule
declines if a constant is a parameter, the axes, dtypes or broadcasting do not suit the op, an inner
value has another user, or a write in between could change the answer.

A stage is one sweep over the graph.
"""

from fused.graph.matching.driver import Stage
from fused.graph.rules import (
    activations,
    handwritten_activations,
    handwritten_norms,
    norms,
    reductions,
    residuals,
)

# However it was written, each activation and norm becomes one op. This comes first, since the
# later stages would take the spellings apart.
SINGLE_OPS: tuple[Stage, ...] = (
    (
        *handwritten_activations.RULES,
        *handwritten_norms.RULES,
        *activations.BUILTIN,
        *norms.BUILTIN,
    ),
    norms.SURROUNDINGS,
)

ALL: tuple[Stage, ...] = (
    *SINGLE_OPS,
    (
        *residuals.RULES,
        *activations.BIAS,
        *activations.GATE,
        *reductions.SUM_SQUARES,
        *reductions.LOSS,
    ),
    # The general pairs take what the special ops left, and a loss has first call on a softmax.
    (*activations.PAIRS, *reductions.SOFTMAX),
    # This saves no intermediate, so it is only for a GELU that found no partner.
    activations.LINEAR_BIAS,
)
