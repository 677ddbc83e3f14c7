"""From what profilers saw on two sides to what changed: by function, by op, and as a tree."""
