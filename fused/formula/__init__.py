"""The formula compiler, behind `fused.kernel`. The elementwise ops are made by it too.

Its stages, in order:

    tracing, aten, shaping   a torch function -> expressions over a few primitives
    parts                    expressions -> formulas, each of which one launch computes
    walk                     a formula and its tensors' strides -> a variant, and its arguments
    derivatives              a variant's expressions -> those of its gradients
    columns                  slices and joins -> reads and writes at offsets in a row
    printing                 the sweeps along a row -> source, for csrc/formula/ to loop over
"""

from fused.formula import dispatch as dispatch
