"""From simulated profilers to what is said of them."""

import random
from dataclasses import replace

import pytest

from fused.perf.comparison.comparison import Comparison
from fused.perf.comparison.model import Kind, Measurement, Ratio, Row, Side, Verdict
from fused.perf.profiles.breakdown import with_profile
from fused.perf.profiles.edits import Edits
from fused.perf.profiles.samples import Function, Samples
from tests.browser import offline_page

# By name: the caller, milliseconds of its own, and calls.
USUAL = {"m.run": (None, 1, 1), "m.hot": ("m.run", 50, 1)}
USUAL |= {f"m.f{i}": ("m.run", 49 / 30, 2) for i in range(30)}


def profiled(head, base=USUAL, seed=0, pairs=6, words=None):
    """The machine's speed differs twofold between pairs, and some turns are interrupted."""
    chance, sides = random.Random(seed), [(Samples(), base), (Samples(), head)]
    for _ in range(pairs):
        speed = chance.uniform(1e-3, 2e-3)
        for samples, code in sides:
            samples.begin_replicate()
            luck = {name: speed * chance.gauss(1, 0.03) for name in code}
            for _ in range(5):
                times = {
                    n: [luck[n] * code[n][1] * chance.gauss(1, 0.03), code[n][2]] for n in code
                }
                times[chance.choice(list(code))][0] += 0.05
                samples.add({"functions": {}, "times": times})
    for samples, code in sides:
        places = {None: -1} | {name: i for i, name in enumerate(code)}
        stacks = [[name, places[caller], n, own] for name, (caller, own, n) in code.items()]
        samples.add({"functions": {}, "stacks": stacks, "is_whole": True})
        for name in code:
            own = (words or {}).get(name, [name])
            samples.functions[name] = Function("", "m.py", 1, name.partition(".")[2], own)
    before, after = (sum(own for _, own, _ in code.values()) / 1e3 for code in (base, head))
    values = Measurement(before), Measurement(after), Ratio(after / before)
    return with_profile(Row("case", Verdict.SLOWER, *values), sides[0][0], sides[1][0])


def comparison_of(row):
    return Comparison(Kind.REVISIONS, Side("a"), Side("b"), (row,))


def test_a_slower_function_is_named_with_its_size():
    row = profiled(USUAL | {"m.f7": ("m.run", 49 / 30 + 5, 2)})
    (entry,) = row.profile
    assert entry.function == "m.f7"
    assert entry.low < 0.005 < entry.high
    assert (entry.base, entry.head) == pytest.approx((0.00163, 0.00663), rel=0.08)
    (run,) = (each for each in row.breakdown.others if each.function == "m.run")
    assert run.base_total == pytest.approx(0.1)


def test_unchanged_code_seldom_names_anything():
    rows = [profiled(USUAL, seed=seed) for seed in range(40)]
    assert sum(bool(row.profile) for row in rows) <= 1
    assert "Nothing stands out" in repr(comparison_of(replace(rows[0], profile=())))


def test_a_gross_change_is_named_from_two_pairs():
    row = profiled(USUAL | {"m.f7": ("m.run", 100, 2)}, pairs=2)
    assert [each.function for each in row.profile] == ["m.f7"]


def test_more_calls_are_traced_to_where_they_begin_even_from_one_pair():
    base = USUAL | {"m.middle": ("m.f3", 0.01, 10), "m.leaf": ("m.middle", 1, 100)}
    head = USUAL | {"m.middle": ("m.f3", 0.2, 200), "m.leaf": ("m.middle", 20, 2000)}
    row = profiled(head, base, pairs=1)
    assert [(each.function, each.origin, each.low) for each in row.profile] == [
        ("m.leaf", "m.f3", None)
    ]
    assert "100 → 2,000 calls from m.f3" in repr(comparison_of(row))
    assert "only 1 pair" in repr(comparison_of(row))


@pytest.mark.parametrize(
    ("name", "calls", "code", "is_same"),
    [
        ("other.old", 3, "abc", True),
        ("other.old", 1, "xyz", True),
        ("m.new", 1, "abcd", True),
        ("m.new", 1, "xyz", False),
        ("m.new", 3, "abc", False),
    ],
)
def test_a_function_is_followed_by_two_of_its_name_code_and_calls(name, calls, code, is_same):
    base, head = USUAL | {"m.old": ("m.run", 10, 1)}, USUAL | {name: ("m.run", 20, calls)}
    row = profiled(head, base, words={"m.old": list("abc"), name: list(code)})
    expected = [(name, "m.old")] if is_same else [(name, None), ("m.old", None)]
    assert [(each.function, each.was) for each in row.profile] == expected


@pytest.mark.parametrize(
    ("name", "is_touched"),
    [("same", False), ("A.edited", True), ("A.edited.<genexpr>", True), ("added", True)],
)
def test_an_edit_is_a_change_of_code(tmp_path, name, is_touched):
    method = "class A:\n  def edited(self): return sum(i for i in {})\n"
    sources = {
        "base": "def same(): return 1\n" + method.format("x"),
        "head": method.format("y") + "def added(): 0\ndef same():\n  'Doc.'\n  return 1  # Why.\n",
    }
    for side, text in sources.items():
        (tmp_path / side).mkdir()
        (tmp_path / side / "m.py").write_text(text)
    function = Function(str(tmp_path / "head/m.py"), "m.py", 1, name, [])
    assert Edits(tmp_path / "base", tmp_path / "head").touch(None, function) is is_touched


def test_every_view_keeps_names_as_text_and_the_flame_graph_is_to_scale():
    name = '<img src=x onerror="document.title=1">*a*\x1b[31m'
    comparison = comparison_of(profiled(USUAL | {name: ("m.hot", 100, 1)}))
    assert Comparison.from_json(comparison.to_json()) == comparison
    assert "\x1b" not in repr(comparison)
    assert "&lt;img" in comparison.to_markdown()
    with offline_page() as page:
        page.set_content(comparison.to_html())
        assert page.locator("img").count() == 0
        run, hot, new = (
            page.locator(f".fused-flame [title^='{start}']").bounding_box()
            for start in ("m.run", "m.hot", "<img")
        )
    assert (hot["width"], new["width"]) == pytest.approx(
        (run["width"] * 2 / 3, run["width"] / 3), rel=0.05
    )
    assert run["y"] < hot["y"] < new["y"]
