"""What one night hands to the next."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path

from fused.errors import UsageError
from fused.files import write_text
from fused.measure.bisection.culprit import Culprit
from fused.perf.records import decode, finite

_FORMAT, _VERSION = "fused-nightly-state", 1


@dataclass(frozen=True)
class Regression:
    culprit: Culprit
    remaining: tuple[str, ...]  # its cases that are still worse than before it
    checked: str  # the commit at which that was last measured
    alerted: bool = False  # set only once a report has been written

    @property
    def is_fixed(self) -> bool:
        return not self.remaining


@dataclass(frozen=True)
class Dismissal:
    """A step in these cases' histories that a paired run of its ends did not show."""

    cases: tuple[str, ...]
    good: str
    bad: str


@dataclass
class NightlyState:
    origin: str  # the first baseline; nothing older is reported
    checked: str  # the newest commit that has been compared with the one checked before it
    # For each case, where its drift is measured from, if that has moved on from the origin.
    anchors: dict[str, str] = field(default_factory=dict)
    # For each case, the end of the last step in its history that a paired run has looked into.
    examined: dict[str, str] = field(default_factory=dict)
    regressions: tuple[Regression, ...] = ()
    dismissed: tuple[Dismissal, ...] = ()
    # Ancestors of `checked`, newest first, which tell where a rewritten branch left the old one.
    trail: tuple[str, ...] = ()

    def swap(self, old: Regression | None, *new: Regression) -> None:
        self.regressions = (*(each for each in self.regressions if each is not old), *new)

    def save(self, path: Path) -> None:
        data = {"format": _FORMAT, "version": _VERSION, **finite(dataclasses.asdict(self))}
        write_text(path, json.dumps(data, indent=1) + "\n")

    @staticmethod
    def load(path: Path) -> "NightlyState | None":
        try:
            data = json.loads(path.read_bytes())
            version = data["version"]
            state: NightlyState | None = decode(NightlyState, data) if version == _VERSION else None
        except FileNotFoundError:
            return None
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise UsageError(
                f"{path} is damaged ({error}); restore it, or delete it to forget which "
                "regressions were reported"
            ) from None
        if state is None:
            raise UsageError(f"{path} has format version {version!r}; upgrade fused-bench")
        return state
