"""The base class of every op, and the route that a call takes to a kernel or the reference."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fused.launch import routing, tracing
from fused.launch.errors import ArgumentError
from fused.launch.kernel import Kernel
from fused.launch.layout import Output
from fused.launch.plan import Fields
from fused.launch.shortcut import Shortcut
from fused.ops.base import autocast, autograd

OPS: dict[str, "Schema"] = {}
_library = torch.library.Library("fused", "DEF")


class Schema:
    """An op as torch sees it. Making one defines `torch.ops.fused.<name>`."""

    schema: str

    def __init__(self) -> None:
        self.name = self.schema.partition("(")[0]
        _library.define(self.schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.overload = getattr(torch.ops.fused, self.name).default
        self._defaults = tuple(arg.default_value for arg in self.overload._schema.arguments)
        self.returns = len(self.overload._schema.returns)
        OPS[self.name] = self

    def reference(self, *args: Any, **kwargs: Any) -> Any:
        """The op in plain torch: its specification, its fallback and its lowering."""
        raise NotImplementedError

    def check(self, *args: Any, **kwargs: Any) -> None:
        """Raise `self.error(...)` if the arguments make no sense."""

    def error(self, rule: str) -> ArgumentError:
        return ArgumentError(f"{self.name.removesuffix('_with_sum')}: {rule}")

    def check_dim(self, x: Tensor, dim: int) -> None:
        rank = max(x.dim(), 1)
        if not -rank <= dim < rank:
            raise self.error(
                f"dim must lie in [{-rank}, {rank - 1}] for shape {tuple(x.shape)}, but is {dim}"
            )

    def implement(self, key: str, function: Any) -> None:
        """Register a function of the full argument tuple; the dispatcher leaves out defaults."""

        def with_defaults(*args: Any) -> Any:
            return function(args + self._defaults[len(args) :])

        if key == "Fake":
            torch.library.register_fake(self.overload, with_defaults, lib=_library)
        else:
            _library.impl(self.name, with_defaults, key)


class Op(Schema):
    """An op with kernels. Its methods take the schema's arguments, all of them, in order."""

    # Whether an output may be the very memory of an input that has its layout.
    in_place: ClassVar[bool] = False
    # The torch op that it follows in running as float32 under autocast.
    autocasts_like: ClassVar[str | None] = None

    def __init__(self) -> None:
        super().__init__()
        self.autocast_devices = autocast.devices_that_cast(self.autocasts_like)
        self.shortcut = Shortcut(f"fused::{self.name}", bool(self.autocast_devices))
        self._apply = autograd.function_for(self)
        self.implement("Autograd", self._above_autograd)
        self.implement("CompositeExplicitAutograd", lambda args: routing.compute(self, args))
        self.implement("FuncTorchBatchedDecomposition", lambda args: self.reference(*args))
        self.implement("Fake", lambda args: routing.allocate_only(self, args))
        autocast.register(self)

    def kernel(self, *args: Any, **kwargs: Any) -> Kernel | None:
        """The kernel for these arguments, or None to take the reference."""
        raise NotImplementedError

    def outputs(self, *args: Any, **kwargs: Any) -> Sequence[Output | None]:
        """What the kernel writes. Sizes may be symbolic."""
        raise NotImplementedError

    def fields(self, *args: Any, **kwargs: Any) -> Fields:
        """The kernel's Args, from the outputs and then the arguments, with Operands for tensors."""
        raise NotImplementedError

    def explain(self, *args: Any, **kwargs: Any) -> None:
        """After a kernel has refused its data, raise an error that names the value at fault."""

    def save(self, *args: Any, **kwargs: Any) -> autograd.Saved:
        """From the result and then the arguments: the tensors and the constants for `backward`."""
        raise NotImplementedError

    def backward(self, *args: Any, **kwargs: Any) -> Sequence[Tensor | None]:
        """The leading arguments' gradients, from (wanted, *grads, *tensors, *constants)."""
        raise NotImplementedError

    def with_gradients(self, *args: Any, **kwargs: Any) -> Any:
        """The result of a call that autograd records."""
        return self._apply(*args)

    def __call__(self, *args: Any, out: Any = None) -> Any:
        if not is_dynamo_compiling():
            result = self.shortcut.call(args, out, True)
            if result is True:
                return self.with_gradients(*args)
            if result is not None:
                return result
        return self.overload(*args) if out is None else routing.compute_into(self, args, out)

    def _above_autograd(self, args: tuple[Any, ...]) -> Any:
        result = self.shortcut.call(args, None, False)
        if result is True:
            return self.with_gradients(*args)
        if result is not None:
            return result
        route = routing.find_route(self, args)
        if route is None:
            return self.reference(*args)
        if not tracing.needs_gradients(tracing.tensors_in(args)):
            return self.below_autograd(args)
        routing.note_differentiable(self, route, args)
        return self.with_gradients(*args)

    def below_autograd(self, args: tuple[Any, ...]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return self.overload(*args)


class BackwardOp(Op):
    """A gradient's kernel. Its own gradient, for double backward, is that of its reference."""

    def with_gradients(self, *args: Any, **kwargs: Any) -> Any:
        return self.reference(*args)

    def __call__(self, *args: Any, out: Any = None) -> Any:
        result = self.shortcut.call(args, None, True)
        if result is not None and result is not True:
            return result
        # Batched gradients never reach the Autograd key, where other calls are turned aside.
        if tracing.needs_plain_torch(tracing.tensors_in(args)):
            return self.reference(*args)
        return self.overload(*args)
