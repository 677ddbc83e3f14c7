"""`fused init`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from fused.text.escape import plain


def init(
    folder: Annotated[
        Path, typer.Argument(metavar="FOLDER", help="Your project.", show_default="this folder")
    ] = Path(),
) -> None:
    """Add an asv.conf.json, a starter benchmark and the notebooks to your project.

    No file is overwritten. A project that has an asv suite keeps it, and gets the rest.

    Example: fused init
    """
    from fused.starter import starter_files, write_new

    starter = starter_files(folder)
    for path, content in starter.files.items():
        print(plain(f"{'wrote' if write_new(path, content) else 'kept ':5} {_short(path)}"))
    if starter.sample:
        for path, content in starter.sample.items():
            write_new(path, content)
        print("Until you have results, the notebooks open a sample of fused-bench's own.")
    print(f"\nPut your function in {_short(starter.benchmark)}, then:")
    if not starter.has_commit:
        print("  git init && git add . && git commit")
    print("  fused compare HEAD    # the working tree against the last commit")
    print("  fused history HEAD    # store results for every commit")
    print(f"  jupyter lab {_short(starter.notebooks)}    # needs the lab extra")


def _short(path: Path) -> str:
    return plain(os.path.relpath(path))
