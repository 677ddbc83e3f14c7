"""An op in `torch.ops.fused`, and the route that a call takes to a kernel or the reference."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fused import torch_compat
from fused.dispatching import autocast, autograd, gradient_plans
from fused.launch import routing, tracing
from fused.launch.kernel_op import Computation, KernelOp

OPS: dict[str, "Schema"] = {}
_library = torch.library.Library("fused", "DEF")


class Schema(Computation):
    """An op as torch sees it. Making one defines `torch.ops.fused.<name>`."""

    schema: str

    def __init__(self) -> None:
        self.name = self.schema.partition("(")[0]
        _library.define(self.schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.overload = getattr(torch.ops.fused, self.name).default
        self._defaults = tuple(arg.default_value for arg in self.overload._schema.arguments)
        self.returns = len(self.overload._schema.returns)
        OPS[self.name] = self

    def check_dim(self, x: Tensor, dim: int) -> None:
        rank = max(x.dim(), 1)
        if not -rank <= dim < rank:
            raise self.error(
                f"dim must lie in [{-rank}, {rank - 1}] for shape {tuple(x.shape)}, but is {dim}"
            )

    def with_defaults(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return args + self._defaults[len(args) :]

    def implement(self, key: str, function: Any) -> None:
        """Register a function of the full argument tuple; the dispatcher leaves out defaults."""

        def with_defaults(*args: Any) -> Any:
            return function(args + self._defaults[len(args) :])

        if key == "Fake":
            torch.library.register_fake(self.overload, with_defaults, lib=_library)
        else:
            _library.impl(self.name, with_defaults, key)


class Differentiable(KernelOp):
    """A kernel with a gradient. `overload` takes its calls through torch's dispatcher."""

    overload: Any

    def __init__(self) -> None:
        super().__init__()
        self._apply = autograd.function_for(self)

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
        """The public functions call it by name, which takes a sixth off a small call."""
        if not is_dynamo_compiling():
            result = self.shortcut.call(args, out, True)
            if result is True:
                return self.with_gradients(*args)
            if result is not None:
                return result
        return self.overload(*args) if out is None else routing.compute_into(self, args, out)

    def above_autograd(self, args: tuple[Any, ...]) -> Any:
        result = self.shortcut.call(args, None, False)
        if result is True:
            return self.with_gradients(*args)
        if result is not None:
            return result
        tensors = tracing.tensors_in(args)
        needs_gradients = tracing.needs_gradients(tensors)
        if not tracing.is_eager(tensors):
            # Nothing is launched yet, and choosing a kernel might tie a trace to its sizes.
            if routing.find_backend(self, args) is None:
                return self.reference(*args)
            return self.with_gradients(*args) if needs_gradients else self.below_autograd(args)
        if (route := routing.find_route(self, args)) is None:
            return self.reference(*args)
        if not needs_gradients:
            return routing.launch(self, route, args)
        routing.note_differentiable(self, route, args)
        return self.with_gradients(*args)

    def below_autograd(self, args: tuple[Any, ...]) -> Any:
        with torch_compat.below_autograd():
            return self.overload(*args)


class Gradient(Differentiable):
    """A gradient's kernel. Its own gradient, for double backward, is that of its reference."""

    def with_gradients(self, *args: Any, **kwargs: Any) -> Any:
        return self.reference(*args)

    def __call__(self, *args: Any, out: Any = None) -> Any:
        if is_dynamo_compiling():
            return self.overload(*args)
        result = self._compute(args)
        if (steps := gradient_plans.watched_steps.get()) is not None:
            steps.append(gradient_plans.Step(self, args, result))
        return result

    def _compute(self, args: tuple[Any, ...]) -> Any:
        result = self.shortcut.call(args, None, True)
        if result is not None and result is not True:
            return result
        # Batched gradients never reach the Autograd key, where other calls are turned aside.
        if tracing.needs_plain_torch(tracing.tensors_in(args)):
            return self.reference(*args)
        return self.overload(*args)


class Op(Schema, Differentiable):
    """An op with kernels that torch can dispatch, trace and differentiate."""

    # The torch ops that its counterpart is or ends with. If autocast runs one in float32, so is it.
    autocasts_like: ClassVar[tuple[str, ...]] = ()

    def __init__(self) -> None:
        Schema.__init__(self)
        self.autocast_devices = autocast.devices_that_cast(self.autocasts_like)
        Differentiable.__init__(self)
        self.implement("Autograd", self.above_autograd)
        self.implement("CompositeExplicitAutograd", lambda args: routing.compute(self, args))
        self.implement("FuncTorchBatchedDecomposition", lambda args: self.reference(*args))
        self.implement("Fake", lambda args: routing.allocate_only(self, args))
        autocast.register(self)

    def is_widened(self, *args: Any, **kwargs: Any) -> bool:
        """Whether `autocasts_like` holds for these arguments."""
        return True


class BackwardOp(Op, Gradient):
    """A gradient's kernel that is an op of its own."""
