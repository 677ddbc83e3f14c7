"""A memory plan: when each intermediate is alive, against where it lies."""

import re
from collections.abc import Sequence
from typing import Any, Protocol

import plotly.graph_objects as go

from fused.perf import theme
from fused.text.escape import escape_plotly
from fused.text.units import format_value, scale_for

# What FX adds to an op's name to make a node's.
_NUMBERING = re.compile(r"(_default)?(_\d+)?(?= |$)")


class _MemoryPlan(Protocol):
    """What `Optimized.memory_plan` returns."""

    blocks: Sequence[Any]
    size: int
    lower_bound: int
    without_reuse: int


def lifetimes(plan: _MemoryPlan) -> go.Figure:
    """A rectangle for each block of an arena, coloured by the op that first writes it.

    Args:
        plan: What the `memory_plan` of an optimised model returned.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()).eval()
        >>> x = torch.randn(8, 64)
        >>> fast = fused.optimize(model, (x,))
        >>> figure = fused.perf.figures.lifetimes(fast.memory_plan(x))
    """
    title = "Lifetimes against offsets"
    if not plan.blocks:
        return theme.empty_figure(title, "This call has no intermediates.")
    arena, bound, total = (
        format_value(size, "bytes") for size in (plan.size, plan.lower_bound, plan.without_reuse)
    )
    figure = theme.new_figure(title, f"arena {arena}, lower bound {bound}, without reuse {total}")
    divisor, symbol = scale_for(plan.size, "bytes")
    kinds: dict[str, list[Any]] = {}
    for block in plan.blocks:
        kinds.setdefault(_NUMBERING.sub("", block.name), []).append(block)
    for kind, blocks in sorted(kinds.items(), key=lambda item: -sum(b.size for b in item[1])):
        figure.add_bar(
            name=escape_plotly(kind),
            x=[(block.first + block.last) / 2 for block in blocks],
            width=[block.last - block.first + 1 for block in blocks],
            base=[block.offset / divisor for block in blocks],
            y=[block.size / divisor for block in blocks],
            marker_line={"color": "white", "width": 1},
            hoverinfo="text",
            hovertext=[
                theme.hover(b.name, format_value(b.size, "bytes"), f"steps {b.first} to {b.last}")
                for b in blocks
            ],
        )
    figure.add_hline(plan.lower_bound / divisor, line={"dash": "dot", "color": theme.INK})
    figure.update_layout(barmode="overlay", xaxis_title="step", yaxis_title=f"offset, {symbol}")
    # At the side, since a model has too many ops for one line above.
    figure.update_layout(legend={"orientation": "v", "xanchor": "left", "yanchor": "top"})
    return figure
