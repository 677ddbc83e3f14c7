"""The comparison: computed once, then rendered for the terminal, Markdown, JSON and Jupyter."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fused.perf.comparison import json_format
from fused.perf.comparison.model import ComparisonData
from fused.perf.comparison.render.layout import lay_out
from fused.text.tables import html, markdown, terminal

if TYPE_CHECKING:
    import pandas as pd
    from rich.console import Console


@dataclass(frozen=True, repr=False)
class Comparison(ComparisonData):
    """Two sides, case by case. Print it, display it, or take `to_frame()` or `plot()`.

    Its `exit_status` is that of the command.

    `to_json()` gives the format `fused-comparison`, whose fields are the attributes below. Values
    are in base units, such as seconds and bytes. Each of `rows` has these fields:

    `name`, `params`, `unit`, `higher_is_better`
        The case, or one of its other costs.
    `verdict`, `note`, `traceback`, `out_of_time`
        The verdict, and why there is none.
    `base`, `head`
        Each side's measurement. `value` is the median, and `spread` is half the interquartile
        range, as a share of it. `mean` is given where slow calls part it from the median. There are
        also `samples`, `memory`, and a pytest benchmark's `extra_info`.
    `ratio`, `exact`, `replicates`
        Head over base, as an `estimate` with `low` and `high`. Then whether the values had no
        noise, and how many independent units stand behind the interval.
    `reached`
        False for a case that the change cannot reach.
    `cause`
        The function that slowed an ordinary test.
    `profile`
        A list of the functions that stand out, with the largest change first. In each, `base` and
        `head` are the function's own seconds or bytes in one call of the case, and `low` and `high`
        bound their difference. `base_calls` and `head_calls` count its calls, while `base_total`
        and `head_total` include its callees. `function` and `place` identify it, `touched` says
        that it was edited, `was` is its former name, and `origin` is the caller at which its count
        began to differ.
    `breakdown`
        The rest of a profile, or null if none was asked for. `ops` has the torch ops that stand
        out. `others` and `other_ops` have at most 100 functions and ops that do not. `frames` is
        the flame graph, and `change` is the whole difference. There may also be `notes`, or a
        `failure`.
    `peers`, `bytes_moved`, `flops`
        Further implementations and the work done, from `bench` and `race`.
    `check`
        From a race: "agrees", "differs" or "not checked". Each peer has one too. Where it differs,
        the ratio is no speed-up.
    `calls`
        From a race on recorded calls, how often this row's call was made.

    Attributes:
        kind: "implementations" from `bench` and `race`, and "revisions" or "stored" from `compare`.
        base, head: Each has a `label`, a `commit`, and in `loaded` the files that were imported.
            From `bench` there is a commit only if the code is unedited.
        rows: One for each case.
        machine, date, min_effect, confidence, notes: The circumstances.
        uncovered: The changed functions that no case runs.
        forecast: From a race on recorded calls: the `op`, the run's `seconds`, the op's `share` of
            those, and the run's `gain`.

    Example:
        >>> table = fused.race(torch.tanh, torch.Tensor.tanh, shapes=[(8,), (64,)], seconds=0.05)
        >>> text = table.to_markdown()
    """

    def to_frame(self) -> pd.DataFrame:
        """A row per case, in base units, with a column per parameter and per peer."""
        from fused.perf.comparison.render.frame import to_frame  # pandas is slow to import

        return to_frame(self)

    def to_markdown(self) -> str:
        """The table, for a pull request."""
        return markdown.to_markdown(lay_out(self))

    def to_html(self) -> str:
        """A fragment that carries its own style."""
        return html.to_html(lay_out(self))

    def to_json(self) -> str:
        return json_format.to_json(self)

    @staticmethod
    def from_json(text: str) -> Comparison:
        return json_format.from_json(Comparison, text)

    @staticmethod
    def load(path: str | Path) -> Comparison:
        """From a file that `--save` wrote, gzipped or not."""
        return json_format.from_file(Comparison, Path(path).expanduser())

    def plot(self) -> Any:
        """A plotly figure of the speed-ups with their intervals."""
        from fused.perf.comparison.render.chart import speedups  # and so is plotly

        return speedups(self)

    def __repr__(self) -> str:
        return terminal.to_text(lay_out(self))

    def _repr_html_(self) -> str:
        return self.to_html()

    def _ipython_display_(self) -> None:
        from fused.perf.comparison.render.chart import display_in_notebook

        display_in_notebook(self)


def print_comparison(comparison: Comparison, console: Console | None = None) -> None:
    """Print to `console`, or to standard output, fitted to its width."""
    terminal.print_layout(lay_out(comparison), console)
