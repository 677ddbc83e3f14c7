"""`optimize`: a model as a few calls of a native loop over one planned arena."""

from fused.graph.guards import FallbackWarning
from fused.runtime.memory.planner import Block, MemoryPlan
from fused.runtime.optimized import HeldMemory, Optimized, optimize

__all__ = ["Block", "FallbackWarning", "HeldMemory", "MemoryPlan", "Optimized", "optimize"]
