"""The formula compiler, behind `fused.kernel`. The elementwise ops are made by it too.

What the function may do
------------------------

Elementwise
    Arithmetic, powers, exponentials, logarithms, trigonometry, `erf`, rounding, `clamp`, `lerp`,
    and the activations of `torch.nn.functional`.
Choices
    Comparisons, `&`, `|`, `~`, `where`, `masked_fill`, `maximum`, `minimum`, `fmax` and `fmin`.
Reductions over trailing axes
    `sum`, `nansum`, `mean`, `var`, `std`, `amax`, `amin`, `max`, `min`, `any`, `all`, `norm`,
    `logsumexp`, `softmax`, `log_softmax`, `layer_norm` and `rms_norm`.
Losses
    `mse_loss`, `l1_loss`, `smooth_l1_loss`, `huber_loss`, `kl_div`, `poisson_nll_loss`, both binary
    cross-entropies, and the margin and embedding losses but `multi_margin_loss` and
    `multilabel_margin_loss`.
Along the last axis
    Slices with any step, `chunk`, `split`, `unbind`, `cat`, `roll` and `pad`, and `stack(...,
    -1).flatten(-2)`.
Shapes and types
    Broadcasting, adding or dropping axes of size 1, casts, `detach` and `torch.no_grad()`.

It may take any number of tensors and other arguments, and return tensors alone or in tuples, lists
and dicts. It may be a method or a module, call other functions, branch on shapes, and write in
place to its own temporaries. Masks and integer tensors may be read, but integers may only be
compared with a number or turned into floats.

Anything else raises `fused.FormulaError` on the first call, with the op and the line. That includes
a branch on a tensor's value, random numbers, a write to an input, a custom `autograd.Function`, and
questions about strides or gradients. The limits are 600 operations and 48 tensors.

Four kinds of function take more than one launch:

- Results of different shapes, such as rotated queries and keys, each take their own.
- A reduction over other axes than the next one, as in `.sum(-1).mean()`, comes first.
- So do the statistics, if a weight spans only some of the reduced axes, as a group norm's does.
- Costly work on a weight, such as `rate.exp()`, is done once beforehand, and not for every row.

Another build is needed for another dtype, another set of gradients, or an operand that is broadcast
along the innermost axis in one call and not in another.

What it reads
-------------

The function is traced once for each combination of shapes, dtypes and other arguments, which takes
milliseconds, and up to 256 traces are kept. A tensor that it closes over, such as `self.weight`, is
an input and gets its gradient. Globals, closures and attributes are checked on every call, and a
change leads to a new trace. If the function does something that cannot be checked, such as counting
its calls or drawing from Python's random generator, it is traced on every call, with one warning.

A number that changes with every call therefore costs a trace each time. Pass it as a tensor
instead.

Results
-------

A kernel does what every op does, with these differences:

- **Rounding.** Half types are computed in float32 and rounded once, but a cast to a half type and
  back does round. In float32, `+`, `-`, `*`, `/` and `sqrt` give torch's own bits. Gradients at
  ties and corners are torch's.
- **Values are not checked.** Where `binary_cross_entropy` would raise, a probability outside 0 to 1
  gives NaN, and such a target is used as it is.
- **Layout.** Results are new tensors, in the layout of the first input that has all of their axes.
  There is no `out=`.
- **Memory.** The backward pass keeps only the inputs, and computes the rest again.
- **The function itself** runs on float64 and empty tensors, on other devices, under `torch.func`
  and with tensor subclasses. `torch.compile` is given the function too, since only then can it
  follow what the function reads.
- **Exports** hold the op `torch.ops.fused.formula`, whose last argument is the formula. To load
  one, `import fused.formula` first. Second derivatives and ONNX come from that formula, spelled in
  torch's ops.

On the CPU, the error in units of the last place is at most 1.1 for `exp` and `log`, 1.5 for `log1p`
and `erf`, 2 for `expm1`, 2.5 for `sin` and `cos`, and `2 + abs(y)` for `x ** y`. On CUDA it is 4.

`tanh`, `sigmoid`, `gelu` and `softmax` are those of the ops. The inverse trigonometric functions,
`asinh`, `acosh`, `erfc`, remainders, floor division and the sine or cosine of an angle past 65,536
call the C library for each element, so they can be many times slower than torch's. One very long
row with a reduction gets only one thread.

The compiler's stages
---------------------

In the order in which they run::

    tracing, aten, shaping   a torch function -> expressions over a few primitives
    parts                    expressions -> formulas, each of which one launch computes
    walk                     a formula and its tensors' strides -> a variant, and its arguments
    derivatives              a variant's expressions -> those of its gradients
    columns                  slices and joins -> reads and writes at offsets in a row
    printing                 the sweeps along a row -> source, for csrc/formula/ to loop over
"""

from fused.formula import dispatch as dispatch
