"""Changes to torch's tracer, each for the length of a block."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any
from unittest import mock

import torch

from fused.torch_compat.names import PrivateName

_Block = AbstractContextManager[object]
_PYTHON_DISPATCHER = PrivateName("torch._dispatch.python:enable_python_dispatcher")
_SIZE_OBLIVIOUS = PrivateName("torch.fx.experimental._config:backed_size_oblivious")
_MAY_GUARD = PrivateName("torch.export._unlift:_ok_to_generate_guards_fn")
_EXPORTING = PrivateName("torch._export.utils:_compiling_state_context")
_CONVOLUTION_LIBRARY = PrivateName("torch._C:_select_conv_backend")
_CONVOLUTION_LAYOUT = PrivateName("torch._C:_conv_determine_backend_memory_format")
_SLICE_BOUND = PrivateName("torch._subclasses.fake_impls:_compute_slice_index")
_DISPATCH_CACHE = PrivateName("torch:ops.aten.linear.default._dispatch_cache")


def import_the_tracer() -> None:
    """Before forking, or every child that traces would take seconds to."""
    for name in (
        *("torch._dynamo", "torch.export._trace", "torch.export._unlift", "sympy.tensor.tensor"),
        *("torch._inductor.sizevars", "torch.fx.experimental.validator"),
    ):
        with suppress(ImportError):
            importlib.import_module(name)


def _replaced(name: PrivateName, change: Callable[[Any], Any]) -> _Block:
    return mock.patch(name.path.replace(":", "."), change(name.find()))


def python_kernels() -> _Block:
    """Those that tracing uses. The native matmul of torch 2.11 refuses symbolic sizes."""
    block: _Block = _PYTHON_DISPATCHER.find()()
    return block


def sizes_may_be_one() -> _Block:
    """By default tracing fixes a size of 1, and assumes that other sizes are never 1."""
    _SIZE_OBLIVIOUS.find()
    settings = importlib.import_module("torch.fx.experimental._config")
    block: _Block = settings.patch(backed_size_oblivious=True)
    return block


def size_guards_wherever_called() -> _Block:
    """Export leaves them out if a file on the stack has torchao or executorch in its path."""
    return _replaced(_MAY_GUARD, lambda _: lambda: True)


def as_if_exporting() -> _Block:
    block: _Block = _EXPORTING.find()()
    return block


@contextmanager
def convolutions_of_any_size() -> Iterator[None]:
    """Tracing asks which library would run a convolution, and ties the graph to the answer."""
    with _replaced(_CONVOLUTION_LIBRARY, _unguarded), _replaced(_CONVOLUTION_LAYOUT, _unguarded):
        yield


def _unguarded(choose: Callable[..., Any]) -> Callable[..., Any]:
    def by_the_example(*args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get("input")  # torch 2.11 names it.
        sizes = getattr(getattr(x, "fake_mode", None), "shape_env", None)
        with sizes.suppress_guards() if sizes else nullcontext():
            return choose(*args, **kwargs)

    return by_the_example


def slices_of_known_size() -> _Block:
    """Torch 2.11 takes the size of `x[-1:]` to depend on the data, if x may be empty."""
    if torch.__version__ >= "2.13":
        return nullcontext()
    return _replaced(_SLICE_BOUND, lambda resolve: partial(_slice_bound, resolve))


def _slice_bound(resolve: Callable[..., Any], size: Any, index: Any) -> Any:
    bound = resolve(size, index)
    if bound is None:
        with suppress(RuntimeError):  # It does depend on the data.
            start = index + size if index < 0 else index
            # Export turns min and max into expressions, which the caller could not compare.
            bound = 0 if start < 0 else size if start > size else start
    return bound


@contextmanager
def traced_through(op: Any, stand_in: Callable[..., Any]) -> Iterator[None]:
    """Tracing takes a composite op's result from `stand_in`, unless that is NotImplemented."""
    _DISPATCH_CACHE.find()
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    usual = op.py_kernels.get(composite) or partial(op._op_dk, composite)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        result = stand_in(*args, **kwargs)
        return usual(*args, **kwargs) if result is NotImplemented else result

    keys = [composite, *(key for key, held in op.py_kernels.items() if held is usual)]
    try:
        with mock.patch.dict(op.py_kernels, dict.fromkeys(keys, kernel)):
            op._dispatch_cache.clear()
            yield
    finally:
        op._dispatch_cache.clear()
