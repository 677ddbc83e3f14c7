"""What would settle a case that stayed inconclusive."""

import math

from fused.measure.comparing.schedule import Budget
from fused.perf.comparison.sequential import LOOKS, Evidence, Rule, assess, pairs_to_settle


def advice(evidence: Evidence, rule: Rule, budget: Budget) -> str:
    if needed := pairs_to_settle(evidence, rule):
        # More than it had, whatever the sum says, and coarse, so that cases share a footnote.
        seconds = max(budget.spent * needed / evidence.pairs, 1.5 * budget.limit, 60)
        minutes = 2 ** math.ceil(math.log2(seconds / 60))
        return f"about {needed} process pairs may settle it: fused compare --budget {minutes}m"
    ratio = assess(evidence, rule).ratio
    if ratio and ratio.low and ratio.high and not ratio.low <= 1 <= ratio.high:
        return "it changed, by too nearly --min-effect to tell which is larger; try a smaller one"
    if evidence.pairs >= LOOKS[-1]:
        return "too noisy for any --budget; try a quieter machine or a larger --min-effect"
    return "too noisy so far; try a quieter machine, more --budget or a larger --min-effect"
