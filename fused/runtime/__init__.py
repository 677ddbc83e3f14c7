"""`optimize`: a model as a few calls of a native loop over one planned arena."""

from fused.runtime.memory.planner import Block, MemoryPlan
from fused.runtime.optimized import HeldMemory, Optimized, optimize
from fused.runtime.state import FallbackWarning

__all__ = ["Block", "FallbackWarning", "HeldMemory", "MemoryPlan", "Optimized", "optimize"]
