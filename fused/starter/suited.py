"""Which of the notebooks suit a project. The others are about fused-bench's own kernels."""

import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

_FOR_RESULTS = ("02_history.ipynb", "03_your_results.ipynb")
_FOR_MODELS = ("05_explain.ipynb", "06_optimize.ipynb", "09_why_slower.ipynb")
_FOR_KERNELS = ("08_your_own_kernel.ipynb",)
_TORCH = re.compile(rb"^\s*(import|from) torch\b|^\s*torch\b|[\"']torch[\"'<>=~! ]", re.MULTILINE)
_IMPORT = re.compile(rb"^(import|from) \w", re.MULTILINE)
_MOST_FILES, _HEAD_BYTES = 5000, 16_000


def suited_notebooks(folder: Path) -> tuple[str, ...]:
    has_code = False
    for path in islice(_sources(folder), _MOST_FILES):
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        if _TORCH.search(head):
            return (*_FOR_RESULTS, *_FOR_MODELS, *_FOR_KERNELS)
        has_code = has_code or bool(_IMPORT.search(head))
    # A project that is only starting may well start with a kernel.
    return _FOR_RESULTS if has_code else (*_FOR_RESULTS, *_FOR_KERNELS)


def _sources(folder: Path) -> Iterator[Path]:
    """Those of the project itself, and not of an environment inside it."""
    for parent, folders, names in os.walk(folder):
        is_environment = "pyvenv.cfg" in names or "conda-meta" in folders
        folders[:] = [] if is_environment else sorted(f for f in folders if f[0] != ".")
        for name in names:
            path = Path(parent, name)
            is_source = name.endswith(".py") or name in ("pyproject.toml", "requirements.txt")
            if is_source and path.is_file() and os.access(path, os.R_OK):
                yield path
