"""`optimize_`: the model keeps its class and methods, and its `forward` takes the fast path."""

import functools
import gc
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling

from fused import torch_compat
from fused.errors import UsageError
from fused.graph.following.stores import StandIn
from fused.graph.following.trial_run import activity
from fused.graph.replacing.replacements import Replace, Replacements, Stored
from fused.runtime.kernels.precision import Precision
from fused.runtime.optimized import Optimized
from fused.runtime.serving.module_server import ModuleServer

ModuleT = TypeVar("ModuleT", bound=nn.Module)
_CALLS = ("_call_impl", "inner")  # of nn.Module


def optimize_(
    model: ModuleT,
    weights: str | None = None,
    *,
    activations: str | None = None,
    replace: Replace = None,
) -> ModuleT:
    """Speed up a module's inference in place, and return it.

    Each way of calling it is captured in the background, and the model's own code answers until
    then. `fused.runtime.warm_up(model)` waits for that. Calls that need gradients run as before. So
    does code that cannot be captured, and then the sub-modules that it calls are served instead.
    `fused.runtime.usage(model)` says how it is doing.

    Args:
        model: An ordinary module. For a `transformers.pipeline`, give its `model`.
        weights: "bfloat16" or "int8", to round the weights of the linear layers. That is faster,
            and changes the results a little.
        activations: The same type, to round their inputs too and multiply in it. See
            `fused.runtime.kernels.precision`.
        replace: `{reference: kernel}`, to call your kernel wherever the model computes the function
            `reference`. See `fused.graph.replacing`.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()).eval()
        >>> x = torch.randn(8, 64)
        >>> model = fused.optimize_(model)
        >>> with torch.no_grad():
        ...     y = model(x)
    """
    if not isinstance(model, nn.Module) or isinstance(model, Optimized | torch.jit.ScriptModule):
        raise UsageError(
            f"optimize_ takes an ordinary torch.nn.Module, not a {type(model).__name__}; "
            "for a pipeline give its .model, and for a function use fused.optimize"
        )
    precision, replacements = Precision(weights, activations), Replacements(replace)
    servers = (fast.server for _, fast in fast_forwards(model))
    if any((s.precision, s.replacements.pairs) != (precision, replacements.pairs) for s in servers):
        deoptimize_(model)
    _prepare_the_process()
    _install(model, precision, replacements, is_part=False)
    for module in _called_by_generate(model):
        _install(module, precision, replacements, is_part=False)
    return model


def deoptimize_(model: ModuleT) -> ModuleT:
    """Undo `optimize_`, free what it held, and return the model.

    Args:
        model: A module that was given to `optimize_`, or one that holds such modules.

    Example:
        >>> model = fused.deoptimize_(fused.optimize_(torch.nn.Linear(64, 64)))
    """
    for _, fast in list(fast_forwards(model)):
        fast.server.retire()
        del vars(fast.module)["forward"]
        if fast.replaced is not None:
            vars(fast.module)["forward"] = fast.replaced
    return model


def fast_forwards(model: nn.Module) -> Iterator[tuple[str, "FastForward"]]:
    for path, module in model.named_modules():
        if isinstance(fast := vars(module).get("forward"), FastForward) and fast.module is module:
            yield path, fast


@functools.cache
def _prepare_the_process() -> None:
    torch_compat.import_the_tracer()
    # So many new objects make a full collection due, which would stop a live call for 0.3 s.
    gc.collect()


def _install(
    module: nn.Module, precision: Precision, replacements: Replacements, is_part: bool
) -> None:
    replaced = vars(module).get("forward")
    if isinstance(replaced, FastForward):
        if replaced.module is module:
            return
        replaced = replaced.replaced  # This module is a shallow copy.
    vars(module)["forward"] = FastForward(
        module, replaced, is_part, precision.weights, replacements, precision.activations
    )


def _called_by_generate(model: nn.Module) -> Iterator[nn.Module]:
    """transformers' `generate` calls these itself, and not through the model that holds them."""
    if not all(hasattr(type(model), name) for name in ("generate", "get_encoder")):
        for inner in model.children():
            yield from _called_by_generate(inner)
        return
    yield model
    if getattr(model.config, "is_encoder_decoder", False):
        yield model.get_encoder()  # type: ignore[operator]


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost sub-modules that are worth a capture, which a single layer is not."""
    for inner in module.children():
        if isinstance(inner, Optimized | torch.jit.ScriptModule):
            continue
        if type(inner).forward is nn.Module.forward:  # A container.
            yield from _parts(inner)
        elif any(True for _ in inner.children()) and any(True for _ in inner.parameters()):
            yield inner


class FastForward(StandIn):
    """Stands in a module's `forward`, and looks like it. Saved models name this class."""

    def __init__(
        self,
        module: nn.Module,
        replaced: Callable[..., Any] | None,
        is_part: bool,
        weights: str | None = None,
        replacements: Replacements | Stored | None = None,
        activations: str | None = None,
    ) -> None:
        self.module, self.replaced = module, replaced
        if not isinstance(replacements, Replacements):
            replacements = Replacements.from_stored(replacements or ())
        self.server = ModuleServer(self, is_part, Precision(weights, activations), replacements)

    def forward_of(self, module: nn.Module) -> Callable[..., Any]:
        """The module's own code, as it is now."""
        return self.replaced or type(module).forward.__get__(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self.forward_of(self.module)(*args, **kwargs)
        module, server = self._receiver(sys._getframe(1)), self.server
        if server.calls_to_rest > 0:
            server.calls_to_rest -= 1
            causes, cause = server.latest_miss
            causes[cause] += 1
        # Whoever traces or watches must see the model's own code.
        elif module is self.module and not (is_compiling() or activity.is_watching):
            return server.answer(args, kwargs)
        return self.forward_of(module)(*args, **kwargs)

    def _receiver(self, caller: Any) -> nn.Module:
        """A shallow copy of the module has this same object. Only the caller tells them apart."""
        code = caller.f_code
        if code.co_name in _CALLS or code.co_varnames[:1] == ("self",):
            found = caller.f_locals.get("self")
            if isinstance(found, nn.Module) and vars(found).get("forward") is self:
                return found
        return self.module

    def pass_on(self) -> bool:
        """Have the sub-modules served, and say whether there are any."""
        parts = list(_parts(self.module))
        for part in parts:
            _install(part, self.server.precision, self.server.replacements, is_part=True)
        return bool(parts)

    def __getattr__(self, name: str) -> Any:
        if name == "__wrapped__":
            return self.forward_of(self.module)
        if name not in ("__name__", "__qualname__", "__code__", "__self__", "__func__"):
            raise AttributeError(name)
        return getattr(self.forward_of(self.module), name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model is optimised too, and has the captures."""
        server, precision = self.server, self.server.precision
        options = precision.weights, server.replacements.stored(), precision.activations
        return FastForward, (self.module, self.replaced, server.is_part, *options), server.saved()

    def __setstate__(self, captures: list[Any]) -> None:
        self.server.inherit(captures)
