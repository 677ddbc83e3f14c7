"""Keeps a captured graph true to its model, and says when a graph cannot stand for it.

A graph stands in for a model only if everything that the model's code read and did is of a kind
that we can check or replay. To find that out, `fuse`, `optimize` and `optimize_` run the model on
the example, and note each line that runs and each native function that it calls. Every call then
checks what those lines can have read:

- sub-modules, hooks, training flags, and each weight's shape, strides and memory;
- attributes, containers and NumPy arrays, at any depth, and the classes and code of the objects
  that hold them;
- closures, globals, built-ins and cached results, also those of installed libraries and of
  `torch.nn`;
- environment variables, context variables and thread-local attributes;
- the settings of torch that the code asks for, and the properties of the inputs that it tests.

If any of this has changed, the model is captured again. An attribute that no line names is not
checked. Recent captures are kept, so switching between two adapters is free.

Anything else sends the calls to the model's own code, with one `FallbackWarning` for each cause.
That happens when:

- it calls a native function that is neither an op nor known to be pure, as for the clock, a file,
  `print`, a warning, an enabled log line, another thread or Python's random generator;
- it uses an object whose state we cannot read, such as an iterator or a connection, or reads over
  200,000 objects;
- it writes to Python state on every call, such as an attribute or a list;
- it catches errors, and runs an op only to see whether it raises one;
- the graph's outputs on the example are off by over 1e-3 of their scale (2e-2 in float16, 1e-1 in
  bfloat16);
- it uses a property of a tensor that no guard covers, such as `_version`, `grad`,
  `storage_offset()` or an attribute that the tensor may lack, or asks
  `torch.compiler.is_compiling()`;
- its result has more to it than values: a tensor with attributes, or a list that the model keeps;
- an input is empty;
- it has been captured again 12 times, of which one is forgotten every five minutes.

torch's own machinery is taken to depend only on its arguments and its modes. The standard library
and the model libraries named in `fused/graph/following/trust.py`, such as transformers and timm,
get some more trust: what they keep with `functools.cache` counts as constant, their branches for a
tracer are checked on the example alone, and a graph does not repeat their warnings.
"""
