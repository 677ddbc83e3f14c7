from fused.ops.elementwise import BINARY, UNARY
from tests.ops.example import Example


def pair(first, second):
    scale = -0.3 if "scale" in (first, second) else 1.0
    return lambda make, r, w: (make(r, w), make.parameter(w), first, second, scale)


def shaped(shapes, ops=("mul", "tanh")):
    return lambda make, r, w: (*(make(*shape) for shape in shapes(r, w)), *ops, 1.0)


EXAMPLES = [
    *(
        Example("elementwise", "_".join(ops), pair(*ops), variant=True)
        for unary in UNARY
        for binary in BINARY
        for ops in ((binary, unary), (unary, binary))
    ),
    Example("elementwise", "equal", shaped(lambda r, w: [(r, w), (r, w)], ("add", "relu"))),
    Example("elementwise", "row_first", shaped(lambda r, w: [(w,), (r, w)], ("tanh", "add"))),
    Example("elementwise", "channel", shaped(lambda r, w: [(2, r, w), (r, 1)])),
    Example("elementwise", "scalar", shaped(lambda r, w: [(r, w), ()], ("sigmoid", "mul"))),
    Example("elementwise", "outer_product", shaped(lambda r, w: [(r, 1), (w,)])),
    Example("elementwise", "per_sample", shaped(lambda r, w: [(r, 3, w), (r, 1, w)])),
    Example(
        "elementwise", "interleaved", shaped(lambda r, w: [(2, r, 2, w), (r, 1, w)]), copies=True
    ),
    Example("gelu", "exact", lambda make, r, w: (make(r, w), None, "none")),
    Example("gelu", "tanh", lambda make, r, w: (make(r, w), None, "tanh"), variant=True),
    Example("gelu", "bias_tanh", lambda make, r, w: (make(r, w), make.parameter(w), "tanh")),
    Example("silu_mul", "plain", lambda make, r, w: (make(r, w), make(r, w))),
]
