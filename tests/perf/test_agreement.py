"""One finding has one commit, one range and one size, wherever it is shown."""

import base64
import csv
import io
import json
import re

import numpy as np
import pytest

from fused.perf import figures, load
from fused.perf.regressions import describe
from fused.perf.report import build_report
from fused.perf.report.exports import to_csv, to_json
from fused.perf.report.page import to_page
from fused.perf.report.summary import to_lines, to_markdown
from tests.perf.samples import asv_history, hosted


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    times = hosted(20)
    times[:, 1] *= np.random.default_rng(1).lognormal(0, 0.04, 120)
    times[40:, :2] *= 1.2, 1.07  # The second is too noisy to be placed by itself.
    times[30:, 2] *= 0.5
    times[100:, 2] *= 1.15
    series = {f"time_{i}": column.tolist() for i, column in enumerate(times.T)}
    return build_report(load(asv_history(tmp_path_factory.mktemp("results"), series)), "toy")


@pytest.fixture(scope="module")
def page(report):
    text = to_page(report)
    data = json.loads(re.search(r'id="data">(.*?)</script>', text)[1])
    return re.findall(r"<article.*?</article>", text, re.DOTALL), data


def test_the_example_has_a_change_that_alone_would_name_another_commit(report):
    shared = next(each for each in report.analysis.regressions if len(each.changes) == 2)
    alone = next(each for each in report.analysis.histories if each.name == "time_1").steps[0]
    assert shared.order == 40 != alone.index
    assert shared.since < alone.earliest <= alone.latest <= shared.until


def test_every_output_gives_the_same_commit_range_and_size(report, page):
    analysis, (cards, data) = report.analysis, page
    rows = list(csv.DictReader(io.StringIO(to_csv(report).lstrip("\ufeff"))))
    stored = json.loads(to_json(report))["regressions"]
    assert len(stored) == 2
    for finding, card, entry in zip(analysis.regressions, cards, stored, strict=False):
        at, since, until = (
            analysis.commits[o] for o in (finding.order, finding.since, finding.until)
        )
        span, largest = describe.range_of(finding, analysis), describe.size_of(finding.changes[0])
        assert f"fused compare {since.hash[:10]} {until.hash[:10]}" in card
        for text in (card, to_markdown(report), " ".join(to_lines(report)), analysis._repr_html_()):
            assert all(part in text for part in (at.label, span, largest))
        for change, fields in zip(finding.changes, entry["changes"], strict=True):
            size = describe.size_of(change)
            assert size in card
            assert size in to_markdown(report)
            for each in (entry, fields):
                assert [each[k] for k in ("commit", "since", "until")] == [
                    at.hash,
                    since.hash,
                    until.hash,
                ]
            (row,) = (r for r in rows if (r["name"], r["commit"]) == (change.name, at.label))
            assert (row["since"], row["until"]) == (since.label, until.label)
            assert 1 + float(row["change"]) == pytest.approx(change.ratio) == fields["ratio"]

            (chart,) = (each for each in data["histories"] if each["name"][1] == change.name)
            (marker,) = (each for each in chart["changes"] if each["kind"] == "worse")
            assert data["commits"][str(data["axes"][chart["axis"]][marker["at"]])][0] == at.label
            assert (marker["size"], marker["range"]) == (size, span)
            before, after = (y for x, y in chart["line"] if x == marker["at"] - 0.5)
            assert (after / before, after) == pytest.approx((change.ratio, marker["after"]))
            points = np.frombuffer(base64.b64decode(chart["net"]), "<f4")
            sides = points[marker["at"] - 20 : marker["at"]], points[marker["at"] :][:20]
            assert [*map(np.median, sides)] == pytest.approx([before, after], rel=0.03)

            traces = {each.name: each for each in figures.history(analysis, change.name).data}
            assert [*zip(traces["level"].x, traces["level"].y, strict=True)] == [
                *map(tuple, chart["line"])
            ]
            assert (traces["worse"].x[0], traces["worse"].y[0]) == (marker["at"] - 0.5, after)
            assert all(part in traces["worse"].hovertext[0] for part in (size, at.label, span))
            assert (traces["net of the runner"].visible, traces["measured"].visible) == (
                True,
                False,
            )


def test_a_regression_after_a_larger_gain_is_listed_with_its_own_size(page):
    (chart,) = (each for each in page[1]["histories"] if each["name"][1] == "time_2")
    assert (chart["regressed"], chart["overall"]) == (True, chart["changes"][-1]["size"])
    assert chart["overall"].startswith("+1")
