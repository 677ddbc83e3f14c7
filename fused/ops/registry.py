"""Every op in `torch.ops.fused`, by name. Importing `fused.ops` fills it."""

from fused.ops.base.op import OPS

__all__ = ["OPS"]
