"""The manual's examples run, and its lists are complete."""

import importlib
import re
import shlex
import shutil
from collections import defaultdict
from pathlib import Path

import pytest
from typer.main import get_command

from fused import ops
from fused.cli.app import app
from tests.measure.projects import Repo
from tests.perf.samples import pytest_file, write

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text() for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
COMMANDS = get_command(app).commands
BLOCK = re.compile(r"(<!-- not run: [^>]* -->\n+)?^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
# These need a download, a GPU, a cluster or the reader's own results, so they are only parsed.
NEEDS_MORE = {"explain", "export", "doctor", "--model", "cuda", "--scheduler", "--accept"}
NEEDS_MORE |= {"1a2b3c4d", "graviton"}


def blocks(text, *languages):
    return [
        code for why_not, kind, code in BLOCK.findall(text) if kind in languages and not why_not
    ]


def table_rows(name):
    lines = PAGES[ROOT / "docs" / name].splitlines()
    return [line.strip("| ").split(" | ") for line in lines if line.startswith("| `")]


def quoted(text):
    return re.findall("`(.*?)`", text)


LINES = {
    shlex.join(shlex.split(line.partition(" > ")[0], comments=True))
    for text in PAGES.values()
    for code in blocks(text, "", "sh", "console")
    for line in re.findall(r"^(?:\$ )?fused (.*)", code, re.MULTILINE)
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """What the examples take for granted. Its cases count, so no verdict waits on a clock."""
    suite = "def track_layer_norm_and_gelu(): return pkg.N"
    repo = Repo(tmp_path / "project", suite, results_dir="benchmarks/results")
    repo.commit(N=1)
    for name in ("v1.0", "v1.2", "v1.3", "origin/main"):
        repo.git("tag", name)
    repo.commit(N=1)
    for name in ("before.json", "after.json"):
        write(repo.path / name, pytest_file({"a": 1.0}))
    shutil.copytree(ROOT / "results/asv", repo.path / "results/asv")
    write(repo.path / "benchmarks/results/0001.json", pytest_file({"a": 1.0}))
    monkeypatch.chdir(repo.path)
    return repo


@pytest.mark.parametrize("line", sorted(LINES))
def test_a_command_line(command, request, monkeypatch, tmp_path, line):
    name, *arguments = words = shlex.split(line)
    COMMANDS[name].make_context(name, list(arguments))
    if NEEDS_MORE.intersection(words):
        return
    if name == "bench":  # tests/benchmarks runs the cases themselves.
        words.append("--list")
    else:
        monkeypatch.setenv("FUSED_CACHE_DIR", str(tmp_path / "cache"))
        request.getfixturevalue("project")
    done = command(*words)
    assert done.status == 0, done


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize(
    "path", [path for path, text in PAGES.items() if blocks(text, "python")], ids=lambda p: p.stem
)
def test_the_python_of_a_page(path):
    # A package, for the example of a module in benchmarks/cases.
    names = {"__name__": "fused.benchmarks.cases.example", "__package__": "fused.benchmarks.cases"}
    for code in blocks(PAGES[path], "python"):
        if "from_pretrained" not in code:  # The tests download nothing.
            exec(compile(code, path.name, "exec"), names)


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.stem)
def test_links_lead_somewhere(path):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", PAGES[path])):
        target = (path.parent / file).resolve() if file else path
        assert target.exists(), file
        if anchor:
            titles = re.findall("^#+ (.*)", PAGES[target], re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_readme_leads_to_every_page():
    readme = PAGES[ROOT / "README.md"]
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []


def test_the_public_names_are_those_listed():
    listed = defaultdict(set)
    for module, names, _ in table_rows("python.md"):
        listed[module.strip("`")].update(quoted(names))
    for name, names in listed.items():
        module = importlib.import_module(name)
        assert set(module.__all__) == names
        assert all(getattr(module, each) for each in names)
    manual = "".join(PAGES.values())
    assert [name for name in ops.__all__ if not re.search(rf"[`.]{name}\b", manual)] == []


def test_the_commands_and_flags_are_those_listed():
    rows = table_rows("commands.md")
    assert [row[0].split()[1].strip("`") for row in rows if row[0].startswith("`fused")] == [
        *COMMANDS
    ]
    users = defaultdict(list)
    for name, each in COMMANDS.items():
        for flag in (flag for option in each.params for flag in option.opts if flag[0] == "-"):
            users[flag].append(name)
    listed = {f: row[2].split(", ") for row in rows for f in quoted(row[0]) if f[0] == "-"}
    assert listed == {flag: names for flag, names in users.items() if len(names) > 1}
    for row, each in zip(rows, COMMANDS.values(), strict=False):
        flags = {flag for option in each.params for flag in option.opts if flag[0] == "-"}
        assert flags - listed.keys() <= set(quoted(row[-1]))
