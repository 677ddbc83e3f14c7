"""`optimize`: a model as a few calls of a native loop over one planned arena.

When the model's own code answers
---------------------------------

A module serves up to 24 ways of calling it, all on one set of packed weights. An `int` argument is
fixed in the first graph, and free in the next once it has varied, if it lies between 1 and 2²⁰.
After `optimize_`, `usage` counts the other calls in three ways:

waiting
    A capture is not ready yet, or the weights are being packed again.
passed on
    The module's code does something that a graph cannot (see `fused.graph.following`), or reads a
    `threading.local`. Its sub-modules are then served instead.
a fallback
    The call records gradients, is under autocast, `vmap` or a mode of torch's, has a nested tensor,
    or has one of the module's own tensors as an argument. Or the graph raised an error: what it
    wrote is then undone, and the module raises its own error or catches it. Or the module's own
    code is faster than the graph.

To find out which is faster, both are timed on a few real calls of each size, first after 8 calls
and then ever more rarely. Such a call takes as long as both together. So for a call of over 5 ms,
one win settles it, and the next 128 calls are not timed. If the graph has effects, such as random
draws or a custom op, the two take one call each.

Once a module's own code has answered a dozen calls, and no graph serves any of its other calls,
only one call in 32 is checked. So a change that lets it be served may take that many calls to be
noticed.

A shallow copy of the model, as from `copy.copy` or `nn.DataParallel`, runs its own code when it is
called. Call the copy itself, since `copy.forward(x)` still belongs to the original, as with any
`forward` that is set on an instance.

The background
--------------

A capture runs in a forked copy of your process, which is cut off from its files, sockets and shared
memory, and is then thrown away. So nothing is patched where your threads can see it, and no hook
has its effect twice. A custom op does run there. If it writes a file or connects through Python, it
is stopped and the module is passed on. Its native code cannot be stopped, so that must have no such
effect. Handlers that you have given to `os.register_at_fork` run as at any fork.

One thread of ours then packs the weights, builds the kernels and plans the call. It keeps a copy of
the request until it has done so, and no longer. Planning runs the graph, so one with effects is
planned within its first call.

A call pauses for at most 50 ms while that thread notes the model's state. Forking pauses all
threads, for longer in a larger process. A program that ends waits for no capture, but only for the
one op that our thread may be in. `fused.runtime.warm_up(model)` returns once all is ready for the
calls made so far. A server that forks its workers should call it first, or each worker captures for
itself.

A forked process cannot use a GPU. So for a model on one, only `optimize` and `warm_up` capture, in
your own process. Run no other module meanwhile.

What to expect
--------------

Other sizes or strides
    They need no new capture. The arena grows to the largest need.
Outputs
    No later call changes them. As in eager, one may be a view of an input.
Threads
    Any number may call at once, each with its own arena. A call keeps torch's threads awake from
    one kernel to the next.
The weights change
    They are packed again.
Anything else about the model changes
    It is captured again, up to 12 times at once. `fast.refresh()` allows another 12.
`nn.TransformerEncoder` with a padding mask
    The padding is zero, as in eager without gradients.
NaN or infinity in attention
    A bad key reaches only the queries that see it, where in torch it reaches all. A bad query gives
    NaN, and a bad masked value may or may not show.

What is left to torch
---------------------

- An op without a kernel of ours is one step that torch runs, and the rest of the model is planned
  around it. Such are custom ops, `torch.cond`, ops on sizes that depend on the data, 2-D transposed
  and 3-D convolutions, padding other than zeros, `nn.RNN`, and an LSTM with a projection or on a
  packed sequence.
- LSTMs, GRUs, `EmbeddingBag` and a mixture's experts have kernels in float32 only, and `weights=`
  does not round them.
- On a GPU, a new shape costs about twice an eager call.
- The matrix product is tuned for AVX-512 and, with up to six rows, for AVX2. On macOS, on CUDA and
  in float64, torch does the products and nothing is packed.
"""

from fused.graph.tracing.guards import FallbackWarning
from fused.runtime.in_place import deoptimize_, optimize_
from fused.runtime.mapped_weights import release_weights
from fused.runtime.memory.planner import Block, MemoryPlan
from fused.runtime.model_files import load, save
from fused.runtime.optimized import HeldMemory, Optimized, optimize
from fused.runtime.tallies import Usage, usage, warm_up

__all__ = [
    "Block",
    "FallbackWarning",
    "HeldMemory",
    "MemoryPlan",
    "Optimized",
    "Usage",
    "deoptimize_",
    "load",
    "optimize",
    "optimize_",
    "release_weights",
    "save",
    "usage",
    "warm_up",
]
