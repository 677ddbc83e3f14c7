"""Where a project's commits can be read on the web."""

import re
from pathlib import Path

from fused.git import try_git
from fused.measure.project.settings import Config

# Whatever stands before the host may be a token, and never goes into a page.
_HOSTED = re.compile(
    r"(?:\w+://)?(?:[^/@]*@)?(github\.com|gitlab\.com|codeberg\.org)[:/]([\w./-]+?)(?:\.git)?/?"
)


def commit_url_of(config: Config, repo: Path | None) -> str | None:
    """A commit's page, less the hash: asv's `show_commit_url`, or else that of a known host."""
    if config.show_commit_url.startswith(("https://", "http://")):
        return config.show_commit_url
    origin = try_git(repo, "remote", "get-url", "origin") if repo else None
    match = _HOSTED.fullmatch(origin or "")
    return f"https://{match[1]}/{match[2]}/commit/" if match else None
