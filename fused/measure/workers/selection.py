"""Which of a suite's cases to run."""

import difflib
import re
from collections.abc import Collection, Iterable, Sequence

from fused.errors import UsageError
from fused.measure.workers.cases import SuiteCase
from fused.text.name_filter import Patterns

NO_BENCHMARKS = (
    "the suite has no benchmarks; in asv their names start with time_ or track_, and in pytest "
    "they use the benchmark fixture or mark"
)


class NoMatchError(UsageError):
    """The suite has none of the cases that were asked for."""


class Selection:
    """Cases that match any pattern or have any of the exact names. With neither, all of them."""

    def __init__(self, patterns: str | Sequence[str], names: Collection[str] | None = None) -> None:
        self._patterns = Patterns(patterns)
        self.patterns, self.names = self._patterns.texts, names

    @property
    def is_everything(self) -> bool:
        return not self.patterns and self.names is None

    def matches(self, name: str) -> bool:
        return self.is_everything or name in (self.names or ()) or self._patterns.found_in(name)

    def asks_for_control(self, case: SuiteCase) -> bool:
        return case.name in (self.names or ()) or any("control" in text for text in self.patterns)

    def asks_for_device(self, case: SuiteCase) -> bool:
        return case.name in (self.names or ()) or any(case.device in text for text in self.patterns)

    def no_match(self, available: Iterable[str]) -> NoMatchError:
        wanted = [*self.patterns, *(self.names or ())]
        words = {word for name in available for word in re.findall(r"\w+", name)}
        close = [word for text in wanted for word in difflib.get_close_matches(text, words, 2)]
        fix = f"did you mean {' or '.join(close)}?" if close else "--list shows the names"
        return NoMatchError(f"no case matches {', '.join(map(repr, wanted))}; {fix}")
