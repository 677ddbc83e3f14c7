"""Plotly figures, in one theme. Each function returns a figure that can be restyled or saved."""

from fused.perf.figures.comparisons import speedups

__all__ = ["speedups"]
