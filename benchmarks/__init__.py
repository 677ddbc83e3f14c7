"""The benchmark cases. Imports are relative: the wheel ships this as `fused.benchmarks`."""
