"""Graph passes: capture a model, replace patterns by fused ops, explain it, export it.

Limits of fuse
--------------

`fuse` captures the whole model with `torch.export`, so it has limits that `torch.compile(model,
backend="fused")` does not:

- Code that cannot be traced raises `CaptureError`. Other dtypes, devices or autocast raise
  `UsageError`.
- Code that treats a size of 1 specially ties the graph to one side of that test. A Hugging Face
  decoder captured at length 5 refuses length 1.
- It cannot train through a custom `autograd.Function` or a backward hook, and it drops activation
  checkpointing with a warning.
- The result cannot be pickled, so store it with `torch.export`.

The result is a graph in your process, so it is captured there, within the call. The trial runs are
undone, but a side effect outside Python, such as a line in a file, happens in them too.
`torch.export` patches `nn.Module` for the whole process, so the model itself answers if a capture
is due while another thread runs a module, and you should start no other module during one. For a
server, use `optimize_`.

Make changes, such as `eval()`, to the model and not to the result. If the model's weights are
replaced, train the new ones. A deep copy or an export of the result is the graph alone, with no
model to follow or to ask. A copy raises `UsageError` where the model would have answered. The model
also answers if it has a backward hook on a tensor, or one of the old kind.

When the model is faster
------------------------

A graph can lose to a small model, such as one that takes a fast path of torch's. So if a call on
the CPU takes under 10 ms, `fuse` times the graph against the model's own code, once, for about 0.1
s. If gradients are on, it does so again with the backward pass. Where the model wins, it answers
every call of up to twice the example's size. If nothing was fused, it answers at every size unless
the graph won.

The choice can differ between processes, and the last bits of a result with it. Under
`torch.use_deterministic_algorithms(True)` nothing is timed, and a graph in which anything was fused
always answers. The same goes for a model that writes to its buffers or inputs, and for a graph with
a kernel of your own.
"""

from fused.graph.explain_report.report import Report, explain
from fused.graph.onnx.export import OnnxExport, export_onnx
from fused.graph.passes import fuse
from fused.graph.tracing.capture import CaptureError
from fused.graph.tracing.guards import CaptureWarning, FallbackWarning

__all__ = [
    "CaptureError",
    "CaptureWarning",
    "FallbackWarning",
    "OnnxExport",
    "Report",
    "explain",
    "export_onnx",
    "fuse",
]
