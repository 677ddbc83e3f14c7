import torch

from tests.ops.example import Example


def pattern(make, rows, width, dtype, share=0.3):
    """CSR indices with about that share of entries, and an empty row if there are several."""
    chosen = make.integers(100, rows, width) < 100 * share
    chosen[:1, -1], chosen[1:2] = True, False
    offsets = torch.nn.functional.pad(chosen.sum(1).cumsum(0), (1, 0))
    return offsets.to(dtype), chosen.nonzero()[:, 1].contiguous().to(dtype)


def few_outputs(width):
    """The width while that is near a vector's size. Beyond, it would only make the test slow."""
    return width if width < 70 else 2 + width % 5


def sparse(batch, dtype, activation, has_bias=True):
    def args(make, r, w):
        outputs = few_outputs(w)
        offsets, columns = pattern(make, outputs, w, dtype)
        values = make.place(make.normal(len(columns)) * w**-0.5)
        bias = make.parameter(outputs) if has_bias else None
        return make(*batch(r), w), offsets, columns, values, bias, activation

    return args


def hashed(dtype, buckets, terms, has_width):
    def args(make, r, w):
        offsets, keys = pattern(make, r, w, dtype, share=min(0.3, 9 / w))
        if not has_width:
            keys = keys * 0x123456789ABCDEF1
        weight, mixing = make.parameter(buckets), make.parameter(terms) if terms else None
        outputs, width = w if r * w < 2000 or r == 1 else few_outputs(w), w if has_width else None
        return make(len(keys)), offsets, keys, weight, mixing, outputs, width, -7, False

    return args


EXAMPLES = [
    Example(
        "sparse_linear",
        "gelu",
        sparse(lambda r: (r,), torch.int64, "gelu"),
        copies=True,
        cuda_paths=(("gathered", 6, 300), ("transposed", 37, 24)),
    ),
    Example(
        "sparse_linear",
        "one_row",
        sparse(lambda r: (min(r, 1),), torch.int32, "none", has_bias=False),
        variant=True,
    ),
    Example("sparse_linear", "batch", sparse(lambda r: (7, r), torch.int32, "none"), variant=True),
    Example(
        "hashed_linear",
        "mixed",
        hashed(torch.int64, 101, 3, has_width=False),
        cuda_paths=(("mixed", 5, 70),),
    ),
    Example("hashed_linear", "plain", hashed(torch.int32, 2, 0, has_width=True), variant=True),
]
