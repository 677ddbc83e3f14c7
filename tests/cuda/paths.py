"""Calls that between them take every launch path of the CUDA kernels.

The sizes are for the host's two multiprocessors. They are as valid on a GPU, which splits less.
"""

from dataclasses import dataclass

from tests.ops.example import all_examples

EXAMPLES = {str(example): example for example in all_examples()}


@dataclass(frozen=True)
class Path:
    name: str
    example: str
    rows: int
    width: int
    layout: str = "contiguous"

    def __str__(self):
        return f"{self.example}-{self.name}"

    def check(self, setup):
        return setup.check(EXAMPLES[self.example], self.rows, self.width, layouts=[self.layout])


def _along_rows(example):
    """Each size of team, with packs and without, on rows that fit in registers and that do not."""
    yield Path("part_of_a_warp", example, 37, 24)
    yield Path("warp", example, 6, 504)
    yield Path("block", example, 3, 1544)
    yield Path("beyond_registers", example, 3, 8328)
    yield Path("odd_width", example, 3, 1031)
    yield Path("odd_width_beyond_registers", example, 3, 8329)
    yield Path("unaligned", example, 5, 64, "misaligned")
    yield Path("odd_stride", example, 5, 64, "sliced")


def _down_columns(example):
    yield Path("short_columns", example, 2, 1048)
    yield Path("ragged_strip", example, 29, 168)
    yield Path("tall", example, 1101, 8)
    yield Path("tall_odd_width", example, 1101, 3)
    yield Path("unaligned_columns", example, 70, 16, "misaligned")


PATHS = [
    *_along_rows("silu_mul-plain"),
    *_along_rows("elementwise-channel"),
    *_along_rows("add_layer_norm_with_sum-input_bias"),
    *_along_rows("rms_norm-weight"),
    *_along_rows("softmax-last"),
    *_along_rows("sum_squares-rows"),
    *_along_rows("cross_entropy-smoothed"),
    *_down_columns("gelu-bias_tanh"),
    *_down_columns("softmax-middle"),
    *_down_columns("sum_squares-middle"),
    Path("three_axes", "elementwise-per_sample", 5, 72),
    Path("broadcast_along_rows", "elementwise-outer_product", 40, 72),
    Path("rows_in_pieces", "gelu-exact", 1, 20008),
    Path("more_rows_than_blocks", "softmax-last", 520, 520),
    Path("blocks_reduce_twice", "softmax-middle", 9, 32801),
    Path("more_strips_than_blocks", "sum-leading", 1, 140001),
    Path("many_rows_a_team", "add_layer_norm-bias_relu", 300, 72),
    Path("no_column_sums", "layer_norm-plain", 9, 520),
    Path("gemm_then_norm", "linear_add_layer_norm-plain", 9, 520),
    Path("with_sum", "add_rms_norm_with_sum-weight", 9, 520),
    Path("one_block", "sum-all", 1, 32768),
    Path("device_wide", "sum-all", 1, 32769),
    Path("device_wide_unaligned", "sum_squares-mean", 1, 40003, "misaligned"),
    Path("rows_in_pieces", "sum-mean_of_rows", 2, 70000),
    Path("parts_in_two_rounds", "cross_entropy-weights", 9001, 2),
    Path("probabilities", "cross_entropy-probabilities", 7, 1000),
    *(
        Path(name, label, rows, width)
        for label, example in EXAMPLES.items()
        for name, rows, width in example.cuda_paths
    ),
]
