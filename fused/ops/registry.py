"""Every op in `torch.ops.fused`, by name. Importing `fused.ops` fills it."""

from fused.dispatching.op import OPS

__all__ = ["OPS"]
