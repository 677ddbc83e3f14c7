"""The dashboard's controls, in Chromium, against the stored values."""

import struct

import pytest

from fused.perf import load
from fused.perf.report import build_report, write_report
from fused.perf.unpaired.sides import compare_stored
from tests.browser import offline_page
from tests.perf.samples import asv_file, asv_row, commit_hash, noisy, write

ODD = "time_a|b *c* <i>@d"


def label(number):
    return commit_hash(number)[:8]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Each kind of row that a comparison has. Commit n is of November 14 + n."""
    folder = tmp_path_factory.mktemp("results")
    series = {f"time_{i}": noisy(30, seed=i, level=10.0 ** (i - 8)) for i in range(9)}
    series[ODD] = noisy(30, [(10, 103), (20, 0.001)])
    series["time_step"] = noisy(30, [(15, 1.5)])
    series["track_count"] = [20_000_001] * 15 + [20_000_002] * 15
    series["track_signed"] = [n - 12.5 + n % 3 / 7 for n in range(30)]
    for number in range(30):
        slow = 1.4 if number == 7 else 1
        rows = {name: asv_row([values[number]]) for name, values in series.items()}
        grid = [["8", "64"], ["'fused'", "'control'"]]
        rows["time_grid"] = asv_row([slow * 1e-3, slow * 2e-3, 8e-3, 9e-3], grid)
        samples = noisy(9, noise=0.05, seed=number)
        rows["time_sampled"] = [*asv_row([sorted(samples)[4]]), [1], [9], [samples]]
        rows["time_once"] = asv_row([1 + number / 8])[:3]
        rows["time_edited"] = asv_row([1.0], version=f"v{number // 20}")
        rows["time_flaky"] = asv_row([{3: None, 15: float("nan"), 29: None}.get(number, 0.5)])
        rows[f"time_era_{number // 25}"] = asv_row([2.0])
        about = {"params": {"machine": "box", "python": f"3.{11 + number // 28}"}}
        write(folder / f"box/{number}.json", asv_file(rows, number, **about))
        if number == 14:
            write(
                folder / "box/again.json", asv_file({"time_step": asv_row([1.1e-3])}, 14, **about)
            )
        if number % 2:
            rows = {"time_step": asv_row([3 * series["time_step"][number]])}
            write(folder / f"arm/{number}.json", asv_file(rows, number, "arm"))
    index = {"time_grid": {"param_names": ["size", "impl"], "unit": "seconds"}}
    index |= {"track_count": {"unit": "allocations"}, "track_signed": {"unit": "points"}}
    write(folder / "benchmarks.json", {"version": 2, **index})
    return folder


@pytest.fixture(scope="module")
def browser_page(results, tmp_path_factory):
    url = write_report(build_report(load(results), "toy"), tmp_path_factory.mktemp("out")).as_uri()
    with offline_page() as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page, url
        assert errors == []


@pytest.fixture
def visit(browser_page):
    page, url = browser_page

    def go(address=""):
        page.goto("about:blank")
        page.goto(url + address)
        return page

    return go


def test_two_picked_commits_give_the_markdown_of_fused_compare(visit, results):
    page = visit()
    page.click("nav >> text=Compare two commits")
    page.wait_for_selector("#table table")
    assert [page.input_value(each) for each in ("#base", "#head")] == [label(28), label(29)]
    for base, head in [(0, 29), (14, 15), (3, 7), (15, 21), (25, 9), (6, 7)]:
        page.select_option("#base", label(base))
        page.select_option("#head", label(head))
        wanted = compare_stored(label(base), label(head), results=results).to_markdown()
        assert sorted(page.input_value("#markdown").split("\n")) == sorted(wanted.split("\n"))
    page.reload()
    page.wait_for_selector("#table table")
    assert [page.input_value(each) for each in ("#base", "#head")] == [label(6), label(7)]
    markdown = page.input_value("#markdown")
    page.click("#copy")
    page.evaluate("document.body.append(element('textarea', {id: 'pasted'}))")
    page.press("#pasted", "ControlOrMeta+V")
    assert page.input_value("#pasted") == markdown
    page.select_option("#base", label(7))
    assert "same commit" in page.inner_text("#table")
    assert (
        "no commit 0123abcd" in visit("#base=0123abcd").wait_for_selector("#table p").inner_text()
    )


def test_the_filters_and_the_search_are_kept_in_the_address(visit):
    page = visit()
    page.fill("#search", "size=64")
    assert page.locator("#list .case").first.inner_text() == "time_grid(size=64, impl=control)"
    page.fill("#search", "step")
    page.select_option("#machine", "arm")
    page.reload()
    assert page.locator("#list small:first-of-type").all_inner_texts()[0] == "arm"
    assert (page.locator("#list .row").count(), page.input_value("#search")) == (1, "step")
    page = visit()
    assert page.locator("#regressions .case:visible", has_text="time_step").count() == 2
    page.fill("#from", "2023-12-10")
    assert page.locator("#regressions .case:visible", has_text="time_step").count() == 0
    assert page.locator("#list .case", has_text="time_era").all_inner_texts() == ["time_era_1"]
    page.locator("#list .case", has_text="time_0").click()
    page.wait_for_selector("#chart .point")
    assert page.locator("#chart .point").count() == 4


def test_search_finds_a_commit_at_which_nothing_happened(visit):
    page = visit(f"#q={commit_hash(4)}")
    page.click("text=Compare with the one before")
    page.wait_for_selector("#table table")
    assert [page.input_value(each) for each in ("#base", "#head")] == [label(3), label(4)]


def test_a_link_to_a_machine_that_has_gone_says_so(visit):
    page = visit("#benchmark=time_step&machine=retired")
    assert "no results of it on retired" in page.inner_text("#detail")
    assert not page.is_visible("#chart")
    assert "no benchmark time_old" in visit("#benchmark=time_old").inner_text("#notice")


def test_a_chart_zooms_downloads_and_stays_closed(visit):
    page = visit("#q=time_step+box")
    page.click("#list .case")
    page.wait_for_selector("#chart .point")
    page.evaluate("Plotly.relayout('chart', {'xaxis.range': [15.6, 18.4]})")
    ticks = {text[:8] for text in page.locator("#chart .xtick").all_text_contents() if text.strip()}
    assert ticks == {label(16), label(17), label(18)}
    with page.expect_download() as download:
        page.click("[data-title='Download as a picture']")
    assert download.value.suggested_filename == "time_step-on-box.png"
    assert struct.unpack(">2I", download.value.path().read_bytes()[16:24]) == (2400, 1120)
    page.emulate_media(color_scheme="dark")
    page.wait_for_function("() => byId('chart').layout.paper_bgcolor === '#1b2129'")
    page.click("#close")
    page.wait_for_url("**#q=time_step+box")
    page.go_back()
    assert not page.is_visible("#detail")
