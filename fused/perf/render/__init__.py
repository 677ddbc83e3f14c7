"""Views of a comparison, and the unit formatter and escapers that every view shares."""

from typing import TYPE_CHECKING

from fused.errors import UsageError

if TYPE_CHECKING:
    from fused.perf.comparison import Comparison


def show(comparison: "Comparison", output_format: str = "terminal") -> None:
    """Print a comparison on standard output as `terminal`, `markdown` or `json`."""
    if output_format == "terminal":
        from fused.perf.render.terminal import print_comparison

        print_comparison(comparison)
    elif output_format == "markdown":
        print(comparison.to_markdown(), end="")
    elif output_format == "json":
        print(comparison.to_json(), end="")
    else:
        raise UsageError(f"unknown format {output_format!r}; use terminal, markdown or json")
