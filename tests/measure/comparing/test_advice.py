import math

import pytest

from fused.measure.comparing.advice import advice
from fused.measure.comparing.schedule import Budget
from fused.perf.comparison.sequential import Evidence, Rule


@pytest.mark.parametrize(
    ("change", "scatter", "pairs", "words"),
    [
        (0, 0.021, 18, "--budget 2m"),  # One more pair would do, but a minute did not.
        (0.05, 0.08, 6, "--budget 8m"),
        (0.019, 0.01, 20, "too nearly --min-effect"),
        (0, 0.5, 6, "more --budget"),
        (0, 0.5, 100, "any --budget"),
    ],
)
def test_advice_fits_the_cause(change, scatter, pairs, words):
    head = [[(1 + change) * math.exp(scatter * sign)] for sign in (1, -1) * (pairs // 2)]
    budget = Budget(None, iter([0, 55]).__next__)
    assert words in advice(Evidence("case", base=[[1.0]] * pairs, head=head), Rule(), budget)
