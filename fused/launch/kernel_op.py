"""The base class of every op that has a kernel, whether or not torch knows of it."""

from collections.abc import Sequence
from typing import Any, ClassVar

from fused.launch import routing
from fused.launch.errors import ArgumentError
from fused.launch.kernel import Kernel
from fused.launch.layout import Output
from fused.launch.plan import Fields
from fused.launch.shortcut import Shortcut


class Computation:
    """What an op computes and which arguments it accepts, however it is run."""

    name: str
    returns = 1

    def reference(self, *args: Any, **kwargs: Any) -> Any:
        """The op in plain torch: its specification, its fallback and its lowering."""
        raise NotImplementedError

    def check(self, *args: Any, **kwargs: Any) -> None:
        """Raise `self.error(...)` if the arguments make no sense."""

    def error(self, rule: str) -> ArgumentError:
        return ArgumentError(f"{self.name.removesuffix('_with_sum')}: {rule}")


class KernelOp(Computation):
    """By itself it has no gradient, and no place in `torch.ops`: `dispatching.op.Op` adds both.

    Its methods take the op's arguments, all of them, in order.
    """

    # Whether an output may be the very memory of an input that has its layout.
    in_place: ClassVar[bool] = False
    # The devices on which autocast changes what it computes in.
    autocast_devices: tuple[str, ...] = ()

    def __init__(self) -> None:
        self.__name__ = self.name  # What FX calls its node.
        self.shortcut = Shortcut(f"fused::{self.name}", bool(self.autocast_devices))

    def kernel(self, *args: Any, **kwargs: Any) -> Kernel | None:
        """The kernel for these arguments, or None to take the reference."""
        raise NotImplementedError

    def is_served(self, *args: Any, **kwargs: Any) -> bool:
        """Whether there is a kernel. Unlike the choice of one, this may not depend on any size."""
        return self.kernel(*args) is not None

    def outputs(self, *args: Any, **kwargs: Any) -> Sequence[Output | None]:
        """What the kernel writes. Sizes may be symbolic."""
        raise NotImplementedError

    def fields(self, *args: Any, **kwargs: Any) -> Fields:
        """The kernel's Args, from the outputs and then the arguments, with Operands for tensors."""
        raise NotImplementedError

    def explain(self, *args: Any, **kwargs: Any) -> None:
        """After a kernel has refused its data, raise an error that names the value at fault."""

    def __call__(self, *args: Any, out: Any = None) -> Any:
        if out is not None:
            return routing.compute_into(self, args, out)
        return routing.compute(self, args) if self.is_served(*args) else self.reference(*args)
