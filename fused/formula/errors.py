"""Why a function has no kernel."""

from fused.errors import UsageError


class FormulaError(UsageError):
    """The function that was given to `fused.kernel` does something that one kernel cannot.

    Example:
        >>> try:
        ...     fused.kernel(lambda x: x.cumsum(-1))(torch.randn(4, 8))
        ... except fused.FormulaError:
        ...     print("refused")
        refused
    """


class RefusedError(Exception):
    """The reason for a FormulaError. The tracer adds the op and the line."""


class UnservedError(Exception):
    """These tensors take plain torch, as they do in any op: they are float64 or empty, say."""
