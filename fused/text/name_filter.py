"""What `--bench` means, for live and stored cases alike."""

import re
from collections.abc import Sequence

from fused.errors import UsageError


class Patterns:
    """Texts or regular expressions, any one of which may be found in a name."""

    def __init__(self, texts: str | Sequence[str]) -> None:
        self.texts = [texts] if isinstance(texts, str) else list(texts)
        self._expressions = [_compile(text) for text in self.texts]

    def found_in(self, name: str) -> bool:
        # A name pasted from the table has brackets, which a regular expression would misread.
        return any(text in name for text in self.texts) or any(
            expression.search(name) for expression in self._expressions
        )


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        if pattern.count("(") > pattern.count(")"):  # The start of a name.
            return re.compile(re.escape(pattern))
        raise UsageError(f"{pattern!r} is not a regular expression: {error}") from None
