"""Sphinx's settings for the manual and the reference. Build with `make docs`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sphinx.application import Sphinx
from typer.main import get_command
from typer.testing import CliRunner

import fused
from fused.cli.app import app as command_line

project, release = "fused-bench", fused.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title, html_show_copyright = "furo", project, False
default_role = "literal"  # Docstrings mark code as Markdown does.
myst_heading_anchors = 3
autodoc_default_options = {"imported-members": True}
autodoc_inherit_docstrings, autodoc_member_order = False, "groupwise"
napoleon_use_ivar = True
python_maximum_signature_line_length = 90

_DOCSTRING = re.compile(r"\]\(\.\./(fused/[\w/]+?)(?:/__init__)?\.py\)")


def _commands() -> Iterator[str]:
    for name in get_command(command_line).commands:
        text = CliRunner().invoke(command_line, [name, "--help"], prog_name="fused").output
        yield f"\n## fused {name}\n\n```text\n{text}```\n"


def _fit_to_the_site(_: Sphinx, page: str, source: list[str]) -> None:
    """On GitHub a link leads to a docstring's file, and here to its place in the reference."""
    source[0] = _DOCSTRING.sub(lambda link: f"](#{link[1].replace('/', '.')})", source[0])
    if page == "reference/commands":
        source[0] += "".join(_commands())
    elif page == "index":
        pages = dict.fromkeys(re.findall(r"\]\(([\w-]+)\.md", source[0]))
        folder = Path(__file__).with_name("reference")
        reference = [f"reference/{path.stem}" for path in sorted(folder.iterdir())]
        for caption, names in (("Manual", pages), ("Reference", reference)):
            source[0] += "\n".join(["", "```{toctree}", ":hidden:", f":caption: {caption}", ""])
            source[0] += "\n".join(["", *names, "```\n"])


def _link_names(*arguments: Any) -> None:
    """A docstring's `fused.something` leads to that entry."""
    lines = arguments[-1]
    lines[:] = [re.sub(r"`(fused(?:\.\w+)+)`", r":py:obj:`\1`", line) for line in lines]


def setup(sphinx: Sphinx) -> None:
    sphinx.connect("source-read", _fit_to_the_site)
    sphinx.connect("autodoc-process-docstring", _link_names)
