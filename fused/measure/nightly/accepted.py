"""The tracked file in which a team says which regressions it will live with, and why."""

import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path

from fused.errors import UsageError
from fused.files import write_text
from fused.measure.bisection.culprit import Culprit
from fused.measure.project.config import Project
from fused.text.escape import plain

_NAME, _VERSION, _LARGEST = "accepted-regressions.toml", 1, 1 << 20
_HEADER = f"# Regressions that `fused nightly` is not to report, by commit.\nversion = {_VERSION}\n"


def accepted_path(project: Project) -> Path:
    return project.folder / _NAME


def read_accepted(path: Path) -> dict[str, str]:
    """The reason for each commit, by its hash or the start of it."""
    if not path.exists():
        return {}
    if path.stat().st_size > _LARGEST:
        raise UsageError(f"{path} is over 1 MiB; remove its old entries")
    try:
        data = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
    if data.get("version") != _VERSION:
        raise UsageError(
            f"{path} must begin with `version = {_VERSION}`, the one this release reads"
        )
    entries = data.get("accepted", [])
    if not isinstance(entries, list) or data.keys() - {"version", "accepted"}:
        raise UsageError(f"in {path}, begin each entry with [[accepted]]")
    reasons = {}
    for number, entry in enumerate(entries, 1):
        commit, reason = (
            entry.get(k) if isinstance(entry, dict) else None for k in ("commit", "reason")
        )
        if not (isinstance(commit, str) and re.fullmatch("[0-9a-fA-F]{7,64}", commit)):
            raise UsageError(
                f'entry {number} of {path} needs commit = "7 or more digits of a hash"'
            )
        if not (isinstance(reason, str) and reason.strip()):
            raise UsageError(f'entry {number} of {path} needs reason = "why this is worth it"')
        reasons[commit.lower()] = reason
    return reasons


def accept(path: Path, commit: str, reason: str) -> None:
    """Append an entry, leaving the rest of the file as its authors wrote it."""
    if not reason.strip():
        raise UsageError('--accept needs --reason "why this is worth it"')
    if any(map(commit.startswith, read_accepted(path))):
        raise UsageError(f"{commit[:8]} is accepted already; its reason can be edited in {path}")
    before = path.read_text(encoding="utf-8-sig") if path.exists() else _HEADER
    # Without control characters, a JSON string is a TOML string.
    quoted = json.dumps(plain(reason), ensure_ascii=False)
    write_text(path, f'{before.rstrip()}\n\n[[accepted]]\ncommit = "{commit}"\nreason = {quoted}\n')


def reason_for(culprit: Culprit, accepted: Mapping[str, str]) -> str | None:
    """A range goes by its last commit, and a commit on a branch by its merge as well."""
    hashes = [commit.hash for commit in (culprit.bad, culprit.merge) if commit]
    matching = (why for start, why in accepted.items() if any(h.startswith(start) for h in hashes))
    return next(matching, None)
