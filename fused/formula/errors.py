"""Why a function has no kernel."""

from fused.errors import UsageError


class FormulaError(UsageError):
    """The function does something that one kernel cannot."""


class RefusedError(Exception):
    """The reason for a FormulaError. The tracer adds the op and the line."""


class UnservedError(Exception):
    """These tensors take plain torch, as they do in any op: they are float64 or empty, say."""
