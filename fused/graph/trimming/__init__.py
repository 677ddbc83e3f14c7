"""Takes out ops that only rearrange values.

In a small model, an op that only rearranges values costs as much as one that computes. So `fuse`
drops the views that equal their base, such as the slice that export records for each `:`.
Where grouped-query attention repeats its keys and values for `scaled_dot_product_attention`, they
are passed unrepeated, in float32 on the CPU. `explain` lists neither.
"""
