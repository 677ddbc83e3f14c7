"""`optimize_`: the model keeps its class and methods, and its `forward` takes the fast path."""

import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from fused.errors import UsageError
from fused.graph.following.examination import Examination
from fused.graph.following.follower import Capture, Tally
from fused.graph.following.trial_run import activity
from fused.graph.guards import GuardError, UncoveredError
from fused.runtime.following import RuntimeFollower
from fused.runtime.optimized import Optimized
from fused.runtime.saved_captures import SavedCapture
from fused.runtime.state import RuntimeState, refuse_unsupported

MAX_FORMS = 8
ModuleT = TypeVar("ModuleT", bound=nn.Module)


def optimize_(model: ModuleT) -> ModuleT:
    """Speed up a module's inference in place, and return it.

    Each way of calling it is captured at its first call, which takes seconds. Calls that need
    gradients run as before. So does code that cannot be captured, and then the sub-modules that
    it calls are served instead. `fused.runtime.usage(model)` says how it is doing.

    >>> fused.optimize_(SentenceTransformer(name)).encode(sentences)  # doctest: +SKIP
    """
    if not isinstance(model, nn.Module) or isinstance(model, Optimized | torch.jit.ScriptModule):
        raise UsageError(
            f"optimize_ takes an ordinary torch.nn.Module, not a {type(model).__name__}; "
            "for a pipeline give its .model, and for a function use fused.optimize"
        )
    if not isinstance(model.forward, FastForward):
        _install(model, is_part=False)
    return model


def deoptimize_(model: ModuleT) -> ModuleT:
    """Undo `optimize_`, free what it held, and return the model."""
    for _, fast in list(fast_forwards(model)):
        del vars(fast.module)["forward"]
        if fast.replaced is not None:
            vars(fast.module)["forward"] = fast.replaced
    return model


def fast_forwards(model: nn.Module) -> Iterator[tuple[str, "FastForward"]]:
    for path, module in model.named_modules():
        if isinstance(fast := vars(module).get("forward"), FastForward):
            yield path, fast


def _install(module: nn.Module, is_part: bool) -> None:
    vars(module)["forward"] = FastForward(module, vars(module).get("forward"), is_part)


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost sub-modules that are worth a capture, which a single layer is not."""
    for child in module.children():
        if type(child).forward is nn.Module.forward:  # A container.
            yield from _parts(child)
        elif any(True for _ in child.children()) and any(True for _ in child.parameters()):
            yield child


def _form(given: Any) -> object:
    """Equal for calls that one capture may serve, whatever their sizes and plain values."""
    if isinstance(given, Tensor):
        return given.dtype, given.ndim, given.device
    if isinstance(given, dict):
        return type(given), *((key, _form(item)) for key, item in given.items())
    if isinstance(given, list | tuple):
        # A list of words is as long as it happens to be.
        is_text = len(given) > 0 and isinstance(given[0], str)
        return type(given), *map(_form, given[:1] if is_text else given)
    return type(given)


class _FormFollower(RuntimeFollower):
    """The captures for one way of calling a module."""

    def __init__(self, owner: "FastForward") -> None:
        super().__init__(owner.followed_model, use_arena=True, module=owner.module)
        self._owner, self.tally = owner, owner.tally
        self.passed_on: str | None = None  # why the sub-modules are served instead

    def keep(self, found: Examination) -> Capture[RuntimeState]:
        if found.refusal and not found.is_passing and not any(self.states()):
            for part in _parts(self._owner.module):
                self.passed_on = found.refusal
                if not isinstance(part.forward, FastForward):
                    _install(part, is_part=True)
        return super().keep(found)

    def captures_for(self, error: UncoveredError) -> bool:
        return isinstance(error, GuardError) or error.another_capture_serves

    def fall_back(self, cause: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.passed_on is None:
            return super().fall_back(cause, args, kwargs)
        self.tally.passed_on[self.passed_on] += 1
        return self.run_model(args, kwargs)

    def warn(self, cause: str) -> None:
        if not self._owner.is_part:  # A deep model would say the same of every layer.
            super().warn(cause)


class FastForward:
    """Stands in a module's `forward`, and looks like it."""

    def __init__(
        self, module: nn.Module, replaced: Callable[..., Any] | None, is_part: bool
    ) -> None:
        self.module, self.replaced, self.is_part = module, replaced, is_part
        self.followed_model = self.__wrapped__ = replaced or type(module).forward.__get__(module)
        self.tally = Tally()
        self.followers: dict[object, _FormFollower] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Whoever traces or watches must see the model's own code.
        if is_compiling() or activity.is_watching:
            return self.followed_model(*args, **kwargs)
        form = _form(args), _form(kwargs)
        follower = self.followers.get(form)
        if cause := self._obstacle(args, kwargs, is_new=follower is None):
            self.tally.count_fallback(cause)
            return self.followed_model(*args, **kwargs)
        follower = follower or self.followers.setdefault(form, _FormFollower(self))
        if follower.passed_on is not None:
            return follower.fall_back("", args, kwargs)
        return follower.call(args, kwargs)

    def _obstacle(self, args: Any, kwargs: Mapping[str, Any], *, is_new: bool) -> str | None:
        if torch.is_grad_enabled() and any(p.requires_grad for p in self.module.parameters()):
            return "the call records gradients; for inference, use torch.no_grad()"
        try:
            refuse_unsupported([*_tensors(args), *_tensors(kwargs)])
        except UsageError as error:
            return str(error).partition(";")[0]
        if is_new and len(self.followers) >= MAX_FORMS:
            return f"the module has been called in more than {MAX_FORMS} ways"
        return None

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__code__", "__self__", "__func__"):
            raise AttributeError(name)
        return getattr(self.followed_model, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model is optimised too, and has the captures."""
        forms = []
        for form, follower in list(self.followers.items()):
            with suppress(pickle.PicklingError, AttributeError):  # An argument of a local class.
                forms.append((pickle.dumps(form), follower.passed_on, follower.saved()))
        return FastForward, (self.module, self.replaced, self.is_part), forms

    def __setstate__(self, forms: list[tuple[bytes, str | None, list[SavedCapture]]]) -> None:
        for form, passed_on, captures in forms:
            follower = _FormFollower(self)
            follower.passed_on, follower.inherited = passed_on, list(captures)
            with suppress(ImportError, AttributeError):  # Then no call can have that form.
                self.followers[pickle.loads(form)] = follower


def _tensors(given: Any) -> Iterator[Tensor]:
    if isinstance(given, Tensor):
        yield given
    elif isinstance(given, dict | list | tuple):
        for item in given.values() if isinstance(given, dict) else given:
            yield from _tensors(item)
