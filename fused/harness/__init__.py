"""What needs both halves of the project: `fused bench` and `fused doctor`."""
