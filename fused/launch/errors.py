"""What an op can raise or warn."""

from fused.errors import FusedError, UsageError


class ArgumentError(UsageError, RuntimeError):
    """An op was called wrongly. It is both a `ValueError` and, as in torch, a `RuntimeError`.

    Example:
        >>> try:
        ...     fused.ops.rms_norm(torch.randn(4, 8), 8, torch.ones(5))
        ... except fused.ops.ArgumentError:
        ...     print("refused")
        refused
    """


class KernelUnavailableError(FusedError, RuntimeError):
    """A call has no kernel, or its kernel cannot be built.

    Example:
        >>> try:
        ...     with fused.ops.require_kernels():
        ...         fused.ops.softmax(torch.randn(4, 8).double())
        ... except fused.ops.KernelUnavailableError:
        ...     print("float64 has no kernel")
        float64 has no kernel
    """


class KernelFallbackWarning(UserWarning):
    """The kernels cannot be built, so the ops use their plain-torch references.

    Example:
        >>> import warnings
        >>> warnings.simplefilter("error", fused.ops.KernelFallbackWarning)
    """
