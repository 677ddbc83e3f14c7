"""An asv project: its configuration, its repository and its revisions."""

import hashlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from fused.errors import UsageError
from fused.files import cache_dir
from fused.git import git, resolve_commit, try_git

_CONFIG_NAMES = ("asv.conf.json", "asv.conf.jsonc")
# Where projects keep their configuration, when it is not at the top.
_USUAL_FOLDERS = ("", "benchmarks", "asv_bench", "asv_benchmarks", "benchmark", "bench", "asv")
# An uncommitted file beyond this is data, which is linked to and not read or copied.
LARGEST_COPY = 64 << 20
_LARGEST_CONFIG = 1 << 20
_FIELD_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("project", "repo", "repo_subdir", "benchmark_dir"), (str,)),
    **dict.fromkeys(("env_dir", "results_dir", "html_dir"), (str,)),
    **dict.fromkeys(("build_command", "install_command"), (str, list, type(None))),
    **dict.fromkeys(("install_timeout", "default_benchmark_timeout"), (int, float)),
    **dict.fromkeys(("pythons", "exclude"), (list,)),
    "matrix": (dict,),
}


@dataclass(frozen=True)
class Revision:
    label: str
    commit: str
    changes: tuple[str, ...] = ()  # the working tree's files that differ from `commit`
    changes_digest: str = ""


@dataclass(frozen=True)
class Project:
    config_path: Path
    config: Any  # an asv.config.Config
    repo: Path
    has_working_tree: bool

    @staticmethod
    def load(config_path: str | Path | None = None) -> "Project":
        """Read the given file, or the one that is nearest to the given or the current folder."""
        path = Path(config_path or ".").resolve()
        path = _find_config(path) if path.is_dir() else path
        config = read_config(path)
        return Project(path, config, *_find_repo(config.repo, path.parent))

    @property
    def folder(self) -> Path:
        return self.config_path.parent

    @property
    def suite(self) -> Path:
        """Today's benchmarks, which run against every revision."""
        return (self.folder / str(self.config.benchmark_dir)).resolve()

    def check_suite(self) -> None:
        if not (self.suite / "__init__.py").is_file():
            raise UsageError(
                f"{self.suite} has no __init__.py; create it, or correct benchmark_dir in "
                f"{self.config_path}"
            )

    @property
    def cache(self) -> Path:
        name = re.sub(r"[^\w-]+", "_", self.config.project)[:30]
        return cache_dir() / "projects" / f"{name}-{digest(str(self.repo))[:8]}"

    def revision(self, name: str | None) -> Revision:
        """A commit by any name that git knows or, for None, the working tree as it is now."""
        if name is not None:
            commit = resolve_commit(self.repo, name)
            return Revision(commit[:8] if name == commit else name, commit)
        if not self.has_working_tree:
            raise UsageError(
                f"{self.config.repo} has no working tree here, so name both revisions, or point "
                f'"repo" in {self.config_path.name} at a local clone'
            )
        commit = resolve_commit(self.repo, "HEAD")
        changes = self._changes()
        contents = [(name, _fingerprint(self.repo / name)) for name in changes]
        return Revision("working tree", commit, changes, digest(contents) if changes else "")

    def _changes(self) -> tuple[str, ...]:
        config = self.config
        outputs = [self.folder / f for f in (config.env_dir, config.results_dir, config.html_dir)]
        outputs = [folder.resolve() for folder in (*outputs, cache_dir())]
        status = git(self.repo, "status", "--porcelain", "-z", "--no-renames", "-uall").split("\0")
        untracked = {entry[3:] for entry in status if entry.startswith("??")}
        outputs += [(self.repo / name).parent for name in untracked if name.endswith("/pyvenv.cfg")]
        names: set[str] = set()
        for name in (entry[3:] for entry in status if entry):
            path = self.repo / name
            is_output = "__pycache__" in path.parts or any(map(path.is_relative_to, outputs))
            if name in untracked and is_output:
                continue
            if (path / ".git").exists():  # A submodule, which git reports as a whole.
                inner = git(path, "ls-files", "-z", "-co", "--exclude-standard").split("\0")
                names.update(str(Path(name, file)) for file in inner if file)
            else:
                names.add(name)
        return tuple(sorted(names))


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def _fingerprint(path: Path) -> str:
    if path.is_symlink():
        return f"link {path.readlink()}"
    if not path.is_file():
        return "absent"
    if (status := path.stat()).st_size > LARGEST_COPY:
        return f"{status.st_size} {status.st_mtime_ns}"
    with path.open("rb") as file:
        return f"{os.access(path, os.X_OK)} {hashlib.file_digest(file, 'sha256').hexdigest()}"


def config_in(folder: Path) -> Path | None:
    candidates = (folder / sub / name for sub in _USUAL_FOLDERS for name in _CONFIG_NAMES)
    return next((path for path in candidates if path.is_file()), None)


def _find_config(start: Path) -> Path:
    for folder in (start, *start.parents):
        if found := config_in(folder):
            return found
        if (folder / ".git").exists():
            break
    raise UsageError(
        f"no asv.conf.json in or above {start}; run this inside an asv project, name the file "
        "with --config, or create one with `fused init`"
    )


def read_config(path: Path) -> Any:
    import json5
    from asv.config import Config

    if not path.is_file():
        raise UsageError(f"{path} does not exist; --config takes the path of an asv.conf.json")
    if path.stat().st_size > _LARGEST_CONFIG:
        raise UsageError(f"{path} is over 1 MiB, so it is not an asv configuration")
    try:
        data = json5.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON (comments are allowed): {error}") from None
    if not isinstance(data, dict) or not data.get("repo"):
        raise UsageError(f'{path} names no repository; add "repo": "." to it')
    config = Config()
    vars(config).update({key: value for key, value in data.items() if value is not None})
    for field, types in _FIELD_TYPES.items():
        if not isinstance(value := getattr(config, field), types):
            raise UsageError(f'"{field}" in {path} must be a {types[0].__name__}, not {value!r}')
    return config


def _find_repo(location: str, folder: Path) -> tuple[Path, bool]:
    if not re.match(r"\w+://|[\w.-]+@[\w.-]+:", location):
        path = (folder / Path(location).expanduser()).resolve()
        if top := try_git(path, "rev-parse", "--show-toplevel"):
            return Path(top).resolve(), True
        git(path, "rev-parse", "--git-dir")  # Raises with git's own reason, unless it is bare.
        return path, False
    # Many projects give their own URL, and then the clone at hand is what the user means.
    if top := try_git(folder, "rev-parse", "--show-toplevel"):
        remotes = [
            line.split()[1] for line in git(folder, "remote", "-v").splitlines() if "(" in line
        ]
        if _repo_name(location) in map(_repo_name, [top, *remotes]):
            return Path(top).resolve(), True
    mirror = cache_dir() / "mirrors" / digest(location)
    mirror.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{mirror}.lock"):
        git(mirror, "init", "--quiet", "--bare")
        refs = ("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*", "+HEAD:refs/default")
        git(mirror, "fetch", "--quiet", "--prune", "--", location, *refs)
        git(mirror, "symbolic-ref", "HEAD", "refs/default")
    return mirror, False


def _repo_name(location: str) -> str:
    return re.split("[/:]", location.rstrip("/"))[-1].removesuffix(".git").lower()
