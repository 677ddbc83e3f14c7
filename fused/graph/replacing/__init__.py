"""`replace={reference: kernel}`: a rule that is made from a user's function.

`fuse`, `optimize`, `optimize_` and `explain` take `replace={reference: kernel}`. Wherever the model
computes what `reference` does, the graph calls `kernel`. Your rules go before ours, the largest
formula first, and ours fuse what is left. `explain` lists each as `replace NAME`. A
`CaptureWarning` says if one matches nothing or is refused somewhere.

The reference is a torch op, or a function of tensors and plain values. It returns a new tensor, or
two of which one is computed from the other, as a norm and the sum before it. Weights must be among
its parameters. The kernel may name its arguments otherwise, and need not take those that have their
default. Both must depend on their arguments alone.

These match:

- the same ops, in a module or not, and in place or not;
- sums and products of up to five terms in any order, and `x * x` for `x**2`;
- any spelling of a norm, GELU or SiLU that our own rules know;
- any value of a parameter such as `eps` or `dim`, which the kernel then gets;
- a size that both read from a tensor.

These do not:

- another identity, such as `exp(a) * exp(b)` for `exp(a + b)`;
- a formula whose inner value the model also uses elsewhere;
- a norm without its weight, where the model calls torch's with one;
- a parameter that Python changes before an op sees it, as in `1 / scale`, unless it has its
  default;
- a constant that differs by over a millionth, or that equals a free size only in the example.

The checks
----------

The kernel is compared with the reference as in a race, on copies of its arguments.

1. **When a graph is captured,** it is tried at the example's shapes on random and on large values,
   and under `fuse` with its gradients. It is refused for that place if it differs or raises, writes
   to an argument, or returns an argument's memory or the same buffer twice. The model's own formula
   then stays.
2. **On the first call with each shape, stride and scalar,** it is tried on the real values. If it
   fails, the reference answers such calls from then on, with one `FallbackWarning`.

So have your kernel raise an error for arguments that it cannot handle. A kernel that is wrong only
for rare values can pass both checks. A result with other strides than the reference's is copied.

The kernel has no backward pass
    `fuse` still trains: the backward pass runs the reference again.
`optimize` and `optimize_`
    The kernel is one step outside the C++ loop, and gets the dtypes and layouts that the model has.
    It also runs in the forked capture.
A call that the model's own code answers
    The kernel is not called. After `optimize_`, a graph is not timed against that code, so a slow
    kernel stays in use.
Saving or copying an optimised model
    The pairs go with it, and it is captured again. To be saved, a function must be importable, and
    an op must be defined before or by loading.
`torch.export` of what `fuse` returns
    A custom op stays, and needs a fake implementation. Any other kernel becomes the reference.
`vmap` and other transforms, `torch.compile`, `export_onnx`
    They get the reference, or the model's own code.

How a reference is matched
--------------------------

A reference cannot be traced until its arguments are known, and only a match tells those. So it is
first traced on guessed arguments, and matched by its ops alone. Each candidate is then traced on
its own arguments, at two sets of sizes, and must match in every value. This is done on the graph as
captured, and again after each stage that gives norms and activations one spelling.
"""
