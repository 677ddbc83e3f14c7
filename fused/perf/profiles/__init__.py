"""From what profilers saw on two sides to what changed: by function, by op, and as a tree.

Reading a profile
-----------------

`+85.0 µs [+81.1, +88.9] in f`
    The change in `f` itself, for one call of the case. Native code counts for its caller. `(rough)`
    replaces an interval that includes zero.
`(edited)`
    Its source differs between the sides, comments aside.
`0 → 618 calls from g`
    Exact counts. The difference begins at `g`, which is called as often as before.
`(the garbage collector)`
    Its time and its count of collections, which are taken out of the function that set it off.
`was old.name`
    It was moved or renamed.
`aten::clone 0 → 12 calls`
    A torch op, with its time, bytes, shapes and calling line.

Jupyter and the nightly page add a flame graph. A change in memory is explained in bytes, by op for
tensors and otherwise by function. An import is explained by module, with each library counted
whole, and CPU time by sampling all Python threads. If profiling fails, the verdict stands.

How it is made
--------------

Profiles come after the verdicts, in up to ten new pairs. Times and counts are cProfile's, less its
measured cost for each call, and are scaled so that the base's add up to its timed value. Ops come
from torch's profiler.

A function or op is named if it changed by 1% of the case and by 5% of the whole change, and there
is evidence beyond noise: its interval excludes zero, its count of calls moved the same way, or it
has half of the change in every pair.

Limits
------

- Profiling slows Python code but not native code, so sizes are rough where the two mix.
- Except for CPU time, only the calling thread is seen. An op on a GPU shows the time to launch it.
- A profile takes about 12 s a case at most, which `compare` adds to its budget. Calls of over a
  second can take longer.
- A case is not profiled if it takes over 10 s, can be called only once, or reports its own value.
- A command is profiled only if it runs Python, and only by function.
"""
