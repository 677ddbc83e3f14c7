"""`optimize`: a model as a few calls of a native loop over one planned arena."""

from fused.runtime.engine import FallbackWarning
from fused.runtime.optimized import HeldMemory, Optimized, optimize
from fused.runtime.planner import Block, MemoryPlan

__all__ = ["Block", "FallbackWarning", "HeldMemory", "MemoryPlan", "Optimized", "optimize"]
