"""`fused.record_calls`, and how it finds the calls of each kind of thing."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from types import FunctionType
from typing import Any

from torch import nn

from fused.checking.float64 import compiler_stance
from fused.errors import UsageError
from fused.graph.callables.arguments import named
from fused.graph.callables.signatures import name_of_callable, signatures_of
from fused.graph.following.trial_run import activity
from fused.harness.recording.calls import Calls
from fused.harness.recording.functions import Spy, intercepted
from fused.harness.recording.ops import OpWatch, is_op
from fused.harness.recording.recorder import Recorder, now

_KINDS = "a module class, a module, a Python function or a torch op"


def record_calls(run: Callable[[], object], of: Any) -> Calls:
    """Call `run()` once, and record its calls of a module class, a module, a function or an op.

    Calls are counted together if they have the same shapes, strides, dtypes and scalars, and the
    same gradient and autocast modes. Modules must also have the same weights' shapes and plain
    attributes, apart from the likes of `layer_idx`. The result prints as a table, with the most
    costly first, and `calls[:5]` keeps the first five.

    A copy of each first call's real arguments is kept, so indices and masks stay valid. Parameters
    are shared with the model and not copied. The limits are 100 distinct calls and 1 GiB. Calls
    past them are counted and timed, and a note gives their share.

    Calls on other threads or in native code are not seen, and a call within another counts as part
    of that one. Models under `torch.compile`, `fuse` or `optimize_` run their own code while they
    are recorded, but the result of `optimize` does not. While an op is recorded,
    `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` leave their native fast paths.

    Args:
        run: It is timed too, so warm it up first. If it makes no call of `of`, that raises
            `UsageError`.
        of: A module class, for the `forward` of every instance, subclasses included. Or a module.
            Or a Python function, method or callable object, under whatever name it was imported or
            stored. Or a torch op or custom op in every spelling, such as `F.softmax`, `x.softmax`
            and `torch.ops.aten.softmax`, also inside torch's Python functions.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()).eval()
        >>> x = torch.randn(8, 64)
        >>> calls = fused.record_calls(lambda: model(x), torch.nn.GELU)
    """
    if not callable(run) or isinstance(run, type):
        raise UsageError(
            f"record_calls takes what to run first, as in `lambda: model(x)`, not {run!r:.60}"
        )
    recorder = Recorder()
    watch = OpWatch(of, recorder.note) if is_op(of) else None
    spies = {} if watch else dict(_spies(of, recorder))
    with ExitStack() as stack:
        stack.callback(recorder.remove_hooks)
        # A compiled or served model would make no calls that we can see.
        stack.enter_context(compiler_stance("force_eager"))
        stack.callback(setattr, activity, "is_watching", activity.is_watching)
        activity.is_watching = True
        for function, spy in spies.items():
            stack.enter_context(intercepted(function, spy))
        if watch:
            stack.enter_context(watch)
        started = now()
        run()
        seconds = now() - started
    calls = recorder.calls(name_of_callable(of), seconds - (watch.overhead() if watch else 0))
    if not calls:
        raise UsageError(
            f"record_calls: no call of {calls.of} could be kept. {calls.notes[0]}"
            if calls.notes
            else f"record_calls: the run made no call of {calls.of}. Calls on other threads, in "
            "native code or in the result of fused.optimize are not seen."
        )
    return calls


def _spies(of: Any, recorder: Recorder) -> Iterator[tuple[FunctionType, Spy]]:
    if isinstance(of, type) and issubclass(of, nn.Module):
        for forward in {inspect.getattr_static(each, "forward") for each in _family(of)}:
            if inspect.isfunction(forward):
                yield forward, _on_method(forward, lambda owner: isinstance(owner, of), recorder)
    elif inspect.isfunction(of):
        yield _checked(of, of), partial(_on_function, recorder, signatures_of(of))
    elif isinstance(of, type | partial) or not callable(of):
        raise UsageError(f"record_calls records {_KINDS}, not {of!r:.60}")
    else:
        owner = of.__self__ if inspect.ismethod(of) else of
        method = getattr(of, "__func__", None) or getattr(
            type(of), "forward" if isinstance(of, nn.Module) else "__call__"
        )
        yield _checked(method, of), _on_method(method, lambda each: each is owner, recorder)


def _family(kind: type) -> set[type]:
    return {kind}.union(*map(_family, kind.__subclasses__()))


def _checked(function: Any, of: Any) -> FunctionType:
    is_lazy = inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function)
    if is_lazy or not inspect.isfunction(function):
        raise UsageError(f"record_calls records {_KINDS}, not {of!r:.60}")
    return function


def _on_function(recorder: Recorder, signatures: Any, twin: Any, args: Any, kwargs: Any) -> Any:
    return recorder.note(partial(twin, *args, **kwargs), lambda: named(signatures, args, kwargs))


def _on_method(method: Any, is_wanted: Callable[[Any], bool], recorder: Recorder) -> Spy:
    signatures = signatures_of(partial(method, None))

    def spy(twin: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (args and is_wanted(args[0])):
            return twin(*args, **kwargs)
        call, module = partial(twin, *args, **kwargs), args[0]
        owner = module if isinstance(module, nn.Module) else None
        return recorder.note(call, lambda: named(signatures, args[1:], kwargs), owner)

    return spy
