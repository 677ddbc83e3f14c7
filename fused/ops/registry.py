"""Every op in `torch.ops.fused`, by name. Importing `fused.ops` fills it."""

from fused.ops.engine.op import OPS

__all__ = ["OPS"]
