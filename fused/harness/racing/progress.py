"""A line that says how far a race has got, and is gone when it ends."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from fused.harness.racing.running import Progress
from fused.text.escape import escape_html, plain


@contextmanager
def showing_progress() -> Iterator[Progress]:
    """It is drawn only between cases, by no thread that could disturb the timing."""
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        handle = ipython.display.display({"text/plain": ""}, raw=True, display_id=True)

        def draw(name: str, done: float) -> None:
            html = f'<progress value="{done:.3f}"></progress> {escape_html(name)}'
            handle.update({"text/html": html}, raw=True)

        try:
            yield draw
        finally:
            handle.update({"text/plain": ""}, raw=True)
    elif sys.stderr and sys.stderr.isatty():
        try:
            yield lambda name, done: _rewrite_line(f"{done:4.0%} {plain(name)[:60]}")
        finally:
            _rewrite_line("")
    else:
        yield lambda name, done: None


def _rewrite_line(text: str) -> None:
    print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
