from dataclasses import replace
from xml.etree import ElementTree

import pandas as pd
import pytest

from fused.errors import UsageError
from fused.perf import analyse, figures, load
from fused.perf.comparison.comparison import Comparison
from fused.perf.comparison.model import Kind, Memory, Side
from fused.perf.comparison.rows import paired_row
from fused.perf.outputs.still import picture_of
from fused.perf.results.table import as_table
from tests.perf.samples import asv_file, asv_history, noisy, write

MARKUP = "<b>x</b> %{y} $a$"


def race(name="sum", late="parallel"):
    rows = []
    for size in (10, 100, 1000, 10_000):
        times = {"one worker": size * 1e-6, "fused": size * 5e-7, late: 1.5e-4 + size * 5e-7}
        row = paired_row(
            f"{name} {size}",
            {impl: [[time * jitter] for jitter in (0.99, 1, 1.01)] for impl, time in times.items()},
            base="one worker",
            head="fused",
            memory={"one worker": Memory(4096, 4), "fused": Memory(1024, 1)},
            params={"workload": name, "elements": str(size)},
        )
        rows.append(replace(row, bytes_moved=4 * size, flops=2 * size))
    return Comparison(Kind.IMPLEMENTATIONS, Side("one worker"), Side("fused"), tuple(rows))


def traces(figure):
    return {trace.name: trace for trace in figure.data}


@pytest.fixture
def analysis(tmp_path):
    series = {"time_flat": noisy(), f"time_{MARKUP}": noisy(steps=[(20, 1.5)], level=2e-3)}
    asv_history(tmp_path, series)
    return analyse(
        load(asv_history(tmp_path, {"time_flat": noisy()}, lambda n: {"machine": "arm"}))
    )


def test_speedups():
    drawn = traces(race().plot())
    assert drawn["over one worker"].x == pytest.approx([2] * 4)
    assert drawn["over the fastest peer"].x[-1] == pytest.approx(1.03)


def test_scaling_marks_the_crossover():
    figure = figures.scaling(race())
    assert list(traces(figure)["one worker"].y) == pytest.approx([1e-5, 1e-4, 1e-3, 1e-2])
    assert 200 < figure.layout.shapes[0].x0 < 500  # the lines cross at 300


def test_scaling_marks_the_crossover_of_any_two_rivals():
    figure = figures.scaling(race(late="dense"), rivals=("one worker", "dense"))
    assert "dense wins from about" in figure.layout.annotations[0].text
    assert not figures.scaling(race(late="dense")).layout.shapes


def test_memory_and_samples():
    fused = traces(figures.memory(race()))["fused"]
    assert (fused.x[0], fused.text[0]) == (0.25, "1.00 KiB in 1 allocation")
    assert list(
        traces(figures.distributions(race(), "sum 10 [fused]"))["fused"].x
    ) == pytest.approx([4.95e-6, 5e-6, 5.05e-6])


def test_roofline():
    drawn = traces(figures.roofline(race(), ceilings=figures.Ceilings(10e9, 50e9)))
    assert (drawn["fused"].x[0], drawn["fused"].y[0]) == pytest.approx((0.5, 0.004))
    roof = drawn["memory, 10.0 GB/s"]
    assert (roof.x[1], roof.y[1]) == pytest.approx((5, 50))


def test_roofline_gives_each_of_many_series_its_own_marker_and_leaves_out_the_copy():
    table = as_table(race())
    table = table.assign(impl=["copy", *(f"impl {i}" for i in range(len(table) - 1))])
    drawn = figures.roofline(table, ceilings=figures.Ceilings(1e9, 1e9)).data
    markers = [each.marker for each in drawn if each.mode == "markers"]
    assert len({each.symbol for each in markers}) == len(markers) == 11


@pytest.mark.parametrize("draw", ["scaling", "distributions", "memory", "history", "heatmap"])
def test_a_figure_takes_a_table_a_comparison_or_an_analysis(draw):
    sources = race(), as_table(race()), analyse(as_table(race()))
    assert len({getattr(figures, draw)(source).to_json() for source in sources}) == 1


def test_a_picture_has_the_words_of_its_figure_as_text(analysis):
    drawn = [
        (figures.history(analysis), ["time_" + MARKUP, "+50", "3 ms", "2023-11-14"]),
        (figures.heatmap(analysis), ["time_flat", "median"]),
        (figures.scaling(race()), ["parallel wins from about", "one worker", "10k", "1 ms"]),
        (figures.speedups(race(MARKUP)), [f"{MARKUP} 10", "2.00×", "over the fastest peer"]),
        (figures.memory(race()), ["1.00 KiB in 1 allocation", "25%"]),
        (figures.distributions(race()), ["sum 10000", "parallel"]),
    ]
    for figure, words in drawn:
        text = "".join(ElementTree.fromstring(picture_of(figure, "svg")).itertext())
        assert [word for word in words if word not in text] == []


def test_a_picture_s_legend_is_not_cut_off():
    picture = ElementTree.fromstring(picture_of(race("a long name " * 4).plot(), "svg"))
    (last,) = (each for each in picture.iter() if each.text == "over the fastest peer")
    letter_width = 5
    assert float(last.get("x")) + letter_width * len(last.text) < float(picture.get("width")[:-2])


def test_a_figure_with_a_trace_that_cannot_be_drawn_gets_no_partial_picture():
    assert picture_of(figures.memory(race()).add_histogram(x=[1, 2]), "svg") is None
    assert picture_of(figures.memory(race()).add_pie(values=[1]), "svg") is None
    assert picture_of(figures.memory(race()).add_vrect(0, 1), "svg") is None


def test_roofline_passes_over_a_newer_machine_that_declares_nothing():
    table = as_table(race())
    newer = table.assign(machine="other", order=table["order"] + 1, flops=0)
    both = pd.concat([table, newer], ignore_index=True).astype({"machine": "category"})
    assert "fused" in traces(figures.roofline(both, ceilings=figures.Ceilings(1e9, 1e9)))


def test_roofline_says_when_its_roofs_are_another_machines():
    assert "roofs are those of this" in figures.roofline(race()).layout.title.subtitle.text


def test_history_opens_on_the_regression_in_real_units(analysis):
    figure = figures.history(analysis)
    assert figure.layout.yaxis.ticksuffix == " ms"
    assert traces(figure)["level"].y == pytest.approx([2, 2, 3, 3], rel=0.01)
    assert "a014a014 · 2023-12-04" in traces(figure)["worse"].hovertext[0]
    with pytest.raises(UsageError, match="time_flat"):
        figures.history(analysis, "time_flta")


def test_heatmap_is_warm_where_it_is_worse(analysis):
    first_row = figures.heatmap(analysis).data[0].z[0]
    assert first_row[0] < 0 < first_row[-1]


def test_names_stay_text_in_every_label(analysis):
    drawn = [figures.history(analysis), figures.heatmap(analysis)]
    drawn += [draw(race(MARKUP)) for draw in (figures.speedups, figures.scaling, figures.memory)]
    drawn += [figures.roofline(race(MARKUP), ceilings=figures.Ceilings(1e9, 1e9))]
    for text in (str(figure.to_plotly_json()) for figure in drawn):
        assert "&lt;b&gt;x" in text
        assert not any(part in text for part in MARKUP.split())
    assert "<b>x" not in analysis._repr_html_()


@pytest.mark.parametrize("results", [{}, {"time_a": [None]}, {"time_a": [[0]]}])
@pytest.mark.parametrize("draw", ["heatmap", "scaling", "memory", "distributions", "roofline"])
def test_a_figure_says_why_it_is_empty(tmp_path, draw, results):
    figure = getattr(figures, draw)(load(write(tmp_path / "a.json", asv_file(results))))
    assert not figure.data
    assert figure.layout.title.subtitle.text.startswith("No")


def test_stages_are_each_set_against_the_one_before():
    bars = figures.stages(race()).data
    assert [bar.name for bar in bars] == ["one worker", "parallel", "fused"]
    assert bars[1].x[-1] == pytest.approx(0.515)
    assert bars[2].text[-1] == "5.00 ms, -2.9% on parallel"


def test_a_series_has_one_colour_in_every_figure():
    lines = {each.name: each.line.color for each in figures.scaling(race()).data}
    boxes = {each.name: each.line.color for each in figures.distributions(race()).data}
    assert (lines, len(set(lines.values()))) == (boxes, 3)
