"""Chains of ops that no rule took become generated kernels.

What the rules leave is searched for chains of ops that one generated kernel can compute. `explain`
lists each as `formula`, with the ops that it took. A model's formulas are compiled side by side,
and those that differ only in sizes and numbers share a build.

A chain needs three ops, or two on over 4,096 elements, since a launch costs what two small ops do.
Ops on masks alone do not count, and an operand whose rows have gaps takes one off, since it is
copied. On the CPU, torch keeps the ops that it does faster: the inverse trigonometric functions,
`asinh`, `acosh`, `erfc`, remainders and floor division.

A chain ends where another op needs one of its values first, or where a write could change what it
reads. It leaves out costly work on a weight, which it would repeat for every row, slices of an axis
whose size is free, and integer arithmetic. Half types are rounded once for the whole chain, so
comparisons and rounding of half values stay outside.
"""
