"""Which of a suite's cases to run."""

import difflib
import re
from collections.abc import Collection, Iterable, Sequence

from fused.errors import UsageError
from fused.measure.workers import Case


class NoMatchError(UsageError):
    """The suite has none of the cases that were asked for."""


class Selection:
    """Cases that match any pattern or have any of the exact names. With neither, all of them."""

    def __init__(self, patterns: str | Sequence[str], names: Collection[str] | None = None) -> None:
        self.patterns = [patterns] if isinstance(patterns, str) else list(patterns)
        self.names = names
        self._expressions = [_compile(pattern) for pattern in self.patterns]

    @property
    def is_everything(self) -> bool:
        return not self.patterns and self.names is None

    def matches(self, name: str) -> bool:
        if self.is_everything or name in (self.names or ()):
            return True
        # A name pasted from the table has brackets, which a regular expression would misread.
        return any(pattern in name for pattern in self.patterns) or any(
            expression.search(name) for expression in self._expressions
        )

    def asks_for_control(self, case: Case) -> bool:
        return case.name in (self.names or ()) or any("control" in text for text in self.patterns)

    def asks_for_device(self, case: Case) -> bool:
        return case.name in (self.names or ()) or any(case.device in text for text in self.patterns)

    def no_match(self, available: Iterable[str]) -> NoMatchError:
        wanted = [*self.patterns, *(self.names or ())]
        words = {word for name in available for word in re.findall(r"\w+", name)}
        close = [word for text in wanted for word in difflib.get_close_matches(text, words, 2)]
        fix = f"did you mean {' or '.join(close)}?" if close else "--list shows the names"
        return NoMatchError(f"no case matches {', '.join(map(repr, wanted))}; {fix}")


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        if pattern.count("(") > pattern.count(")"):  # The start of a name.
            return re.compile(re.escape(pattern))
        raise UsageError(f"{pattern!r} is not a regular expression: {error}") from None
