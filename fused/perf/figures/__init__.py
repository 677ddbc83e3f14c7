"""Plotly figures, in one theme. Each function returns a figure that can be restyled or saved."""

from fused.perf.comparison.render.chart import speedups
from fused.perf.figures.arena import lifetimes
from fused.perf.figures.cases import distributions, memory
from fused.perf.figures.ceilings import Ceilings
from fused.perf.figures.generation import speed_against_bandwidth, speed_against_loss
from fused.perf.figures.limits import roofline
from fused.perf.figures.lossy import engines_against_loss
from fused.perf.figures.over_time import heatmap, history
from fused.perf.figures.sizes import scaling
from fused.perf.figures.stages import stages

__all__ = [
    "Ceilings",
    "distributions",
    "engines_against_loss",
    "heatmap",
    "history",
    "lifetimes",
    "memory",
    "roofline",
    "scaling",
    "speed_against_bandwidth",
    "speed_against_loss",
    "speedups",
    "stages",
]
