"""The selectors behind `explore`. This is the only module that needs ipywidgets."""

import ipywidgets as widgets
from IPython.display import display

from fused.perf.figures.over_time import history, ranked
from fused.perf.regressions import describe
from fused.perf.regressions.analysis import Analysis
from fused.perf.regressions.histories import History
from fused.text.escape import escape_html, plain
from fused.text.units import format_value


class Explorer:
    """Each selector refills the one after it, and the last one redraws."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._histories = ranked(analysis, None, None)
        self._refilling = False
        machines = dict.fromkeys(each.machine for each in self._histories)
        wide = {"width": "auto", "flex": "3 1 360px"}
        narrow = {"width": "auto", "flex": "1 1 220px"}
        options = [(plain(machine), machine) for machine in machines]
        self.machine = widgets.Dropdown(description="Machine", options=options, layout=narrow)
        self.search = widgets.Text(
            description="Filter", placeholder="part of a name", layout=narrow
        )
        self.search.continuous_update = False
        self.benchmark = widgets.Dropdown(description="Benchmark", layout=wide)
        self.commit = widgets.Dropdown(description="Commit", layout=wide)
        self.caption = widgets.HTML()
        self._chart = widgets.Output(layout={"min_height": "450px"})
        rows = ([self.machine, self.search], [self.benchmark], [self.commit])
        self.view = widgets.VBox([*map(widgets.HBox, rows), self._chart, self.caption])
        for selector in (self.machine, self.search, self.benchmark, self.commit):
            selector.observe(lambda event: self._update(event["owner"]), "value")
        self._update(self.machine)

    def _update(self, changed: widgets.Widget) -> None:
        if self._refilling:
            return
        self._refilling = True
        try:
            if changed in (self.machine, self.search):
                self._fill_benchmarks()
            if changed is not self.commit:
                self._fill_commits()
        finally:
            self._refilling = False
        self._draw()

    def _fill_benchmarks(self) -> None:
        """The weightiest first. The choice survives a change of machine."""
        chosen = self.benchmark.value and self.benchmark.value.name
        found = [
            each
            for each in self._histories
            if each.machine == self.machine.value and self.search.value.lower() in each.name.lower()
        ]
        self.benchmark.options = [(plain(each.name), each) for each in found]
        same = [each for each in found if each.name == chosen]
        self.benchmark.value = next(iter(same + found), None)

    def _fill_commits(self) -> None:
        """The newest first, starting on the latest step."""
        shown: History | None = self.benchmark.value
        changes = self._analysis.changes_of(shown) if shown else []
        steps = [int(shown.orders.searchsorted(change.order)) for change in changes if shown]
        options = []
        for i, order in enumerate(shown.orders.tolist() if shown else []):
            commit = self._analysis.commits[order]
            parts = [
                commit.label,
                (commit.date or "")[:10],
                "◆ step" if i in steps else "",
                commit.subject,
            ]
            options.append((plain(" · ".join(filter(None, parts))), i))
        self.commit.options = options[::-1]
        self.commit.value = steps[-1] if steps else len(options) - 1 if options else None

    def _draw(self) -> None:
        shown: History | None = self.benchmark.value
        self._chart.clear_output(wait=shown is not None)
        if shown is None:
            self.caption.value = "No benchmark matches."
            return
        at = self.commit.value
        label = self._analysis.commits[int(shown.orders[at])].label
        with self._chart:
            display(history(self._analysis, shown.name, machine=shown.machine, commit=label))
        text = f"At {label}: {format_value(shown.values[at], shown.unit)}"
        if shown.net is not None:
            text += f", or {format_value(shown.net[at], shown.unit)} net of {shown.net_of}"
        for change in self._analysis.changes_of(shown):
            if change.order == shown.orders[at]:
                about = [
                    *describe.describe_change(change),
                    describe.range_of(change, self._analysis),
                    describe.state_of(change, self._analysis),
                ]
                text += f". A step: {'; '.join(filter(None, about))}"
        self.caption.value = escape_html(f"{text}. This history {describe.sensitivity_of(shown)}.")
