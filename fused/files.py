"""Where the cache lives, and how files are written so that a kill never leaves half of one."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def cache_dir() -> Path:
    """The per-user cache, which is safe to delete. It is not created here."""
    chosen = os.environ.get("FUSED_CACHE_DIR")
    if chosen:
        return Path(chosen).expanduser().absolute()
    import platformdirs  # Not at the top: a bare GPU host sets the variable and may lack this.

    return platformdirs.user_cache_path("fused-bench")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name to write, which becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield partial
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically, creating the folder if need be."""
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")
