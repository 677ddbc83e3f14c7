import re

import pytest

from fused.benchmarks.catalogue import all_cases, select
from fused.errors import UsageError


def names(pattern):
    return [case.name for case in select(pattern)]


def test_no_pattern_is_the_short_headline_set():
    assert names("") == names("headline")
    assert "add_layer_norm 128x768 float32" in names("")
    assert len(names("")) < 20


def test_every_name_selects_its_own_case_alone():
    assert all(select(case.name) == [case] for case in all_cases())


def test_dtypes_and_sizes_match_whole():
    assert {case.dtype for case in select("float16")} == {"float16"}
    assert {case.shape for case in select("10240x512")} == {(10240, 512)}


def test_other_words_are_regular_expressions():
    assert {case.workload for case in select("^layer_norm|^softmax sweep")} == {
        "layer_norm",
        "softmax",
    }


def test_paddles_table_has_every_row_forward_and_backward():
    assert set(names("paddle")) == {
        f"add_tanh {shape} {dtype}{mode}"
        for shape in ("10240x5120", "10240x512", "4096x512")
        for dtype in ("float32", "float16")
        for mode in ("", " +backward")
    }


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("layernorm", "did you mean layer_norm"),
        ("*gelu*", "not a regular expression"),
        ("paddle softmax", "all the words"),
        ("x" * 501, "longer than 500"),
    ],
)
def test_a_bad_pattern_says_what_to_do(pattern, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        select(pattern)
