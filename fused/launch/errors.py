"""What an op can raise or warn."""

from fused.errors import FusedError, UsageError


class ArgumentError(UsageError, RuntimeError):
    """An op was called wrongly. Also a RuntimeError, which is what torch's own ops raise."""


class KernelUnavailableError(FusedError, RuntimeError):
    """A call has no kernel, or its kernel cannot be built."""


class KernelFallbackWarning(UserWarning):
    """The kernels cannot be built, so the ops use their plain-torch references."""
