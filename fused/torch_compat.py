"""The private torch names that fused uses, beyond the idioms that every FX pass shares.

Each function here stands for one of them, and its body is what happens when torch lacks the name.
Use them as `torch_compat.name(...)`: the first use replaces the function by torch's own, so that
later ones cost nothing.
"""

import ctypes
import importlib
import itertools
import operator
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor, UntypedStorage
from torch.autograd import forward_ad

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class PrivateName:
    path: str  # module:attribute
    loss: str  # what a user notices without it
    fallback: Callable[..., Any]
    adapt: Callable[[Any], Any]  # from torch's object to a function like the fallback

    def find(self) -> Any:
        """Torch's own, or None."""
        try:
            return self.adapt(pkgutil.resolve_name(self.path))
        except (ImportError, AttributeError):
            return None


NAMES: dict[str, PrivateName] = {}


class MissingNameError(RuntimeError):
    """A private name is gone, and nothing public does its job."""

    def __init__(self, name: str) -> None:
        path = NAMES[name].path.replace(":", ".")
        super().__init__(f"torch {torch.__version__} has no {path}; upgrade fused-bench")


def has(name: str) -> bool:
    """Whether this torch has the private name behind one of these functions."""
    return (globals().get(name) or __getattr__(name)) is not NAMES[name].fallback


def missing() -> list[PrivateName]:
    return [private for name, private in NAMES.items() if not has(name)]


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, NAMES[name].find() or NAMES[name].fallback)


def _private(
    path: str, loss: str = "some calls are slower", adapt: Callable[[Any], Any] = lambda own: own
) -> Callable[[_Function], _Function]:
    def register(fallback: _Function) -> _Function:
        NAMES[fallback.__name__] = PrivateName(path, loss, fallback, adapt)
        return fallback

    return register


def import_the_tracer() -> None:
    """Before forking, or every child that traces would take seconds to."""
    for name in (
        *("torch._dynamo", "torch.export._trace", "torch.export._unlift", "sympy.tensor.tensor"),
        *("torch._inductor.sizevars", "torch.fx.experimental.validator"),
    ):
        with suppress(ImportError):
            importlib.import_module(name)


# What torch is doing around a call.


class _Untransformable(torch.autograd.Function):
    """It has no `setup_context`, so torch refuses to apply it under a transform."""

    @staticmethod
    def forward(ctx: Any) -> None:
        pass


@_private("torch._C:_are_functorch_transforms_active")
def are_transforms_active() -> bool:
    try:
        _Untransformable.apply()
    except RuntimeError:
        return True
    return False


@_private("torch.autograd:_profiler_enabled", "torch.profiler does not see the native loop")
def is_profiling() -> bool:
    return False


@_private("torch._C:_functorch.is_legacy_batchedtensor")
def is_batched_gradient(tensor: Tensor) -> bool:
    try:
        tensor.untyped_storage()
    except RuntimeError:
        return True
    return False


@_private(
    "torch.autograd.forward_ad:_current_level",
    adapt=lambda _: lambda: forward_ad._current_level >= 0,
)
def may_have_tangents() -> bool:
    return True


@_private("torch._C:_len_torch_dispatch_stack", "fused.optimize runs the original model")
def dispatch_modes() -> int:
    return 1  # Assuming none would let a kernel run behind a tracer's back.


@_private("torch._C:_len_torch_function_stack", "an optimized model ignores TorchFunctionMode")
def function_modes() -> int:
    return 0


def _only_devices(stack: Callable[[], list[Any]]) -> Callable[[], bool]:
    kind = pkgutil.resolve_name("torch.utils._device:DeviceContext")
    return lambda: all(type(mode) is kind and mode.device.type != "meta" for mode in stack())


@_private(
    "torch.overrides:_get_current_function_mode_stack",
    "after torch.set_default_device, fused.optimize runs the original model",
    _only_devices,
)
def modes_only_name_a_device() -> bool:
    return False


@_private(
    "torch._C:_VariableFunctions",
    "few models can be captured",
    lambda functions: vars(type(functions)).__contains__,
)
def is_native_op(name: str) -> bool:
    """Whether `torch` has a built-in function of this name that a tracer sees."""
    return False


@_private(
    "torch._C:_nn",
    adapt=lambda layers: (
        lambda name: getattr(torch._C._VariableFunctions, name, None) or getattr(layers, name, None)
    ),
)
def native_function(name: str) -> Callable[..., Any] | None:
    """The built-in in which torch's function of this name ends."""
    return None


@_private("torch._C:_is_any_autocast_enabled")
def is_any_autocast_enabled() -> bool:
    return torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")


@_private("torch._C:_dynamo.eval_frame.get_eval_frame_callback")
def may_be_compiled() -> object:
    """True while a function from torch.compile runs, also in the frames that it leaves alone."""
    return True


@_private("torch._C:_is_fwd_grad_enabled", "capturing a model is slower")
def is_forward_gradient_enabled() -> bool:
    return False


def _without_modes(disable: Callable[[], Any]) -> Callable[[], AbstractContextManager[object]]:
    @contextmanager
    def without() -> Iterator[None]:
        with disable(), torch._C.DisableTorchFunction():
            yield

    return without


@_private(
    "torch.utils._python_dispatch:_disable_current_modes",
    "a model that calls a fused.kernel cannot be captured",
    _without_modes,
)
def without_modes() -> AbstractContextManager[object]:
    """No tracer sees the ops in this block."""
    return nullcontext()


# The dispatcher and autograd.

_AUTOCAST_RULES = {
    "AutocastCPU": ("aten::cross_entropy_loss", "aten::nll_loss"),
    "AutocastCUDA": (
        "aten::layer_norm",
        "aten::nll_loss",
        "aten::rms_norm",
        "aten::softmax.int",
        "aten::sum",
    ),
}


@_private(
    "torch._C:_dispatch_has_kernel_for_dispatch_key", "the ops follow torch 2.13's autocast rules"
)
def has_autocast_rule(op: str, key: str) -> bool:
    return op in _AUTOCAST_RULES[key]


@_private("torch._C:_dispatch_has_kernel", "an optimized model allocates more")
def is_dispatched(op: str) -> bool:
    return False


@_private("torch._C:_AutoDispatchBelowAutograd", "tracers see the ops' references")
def below_autograd() -> AbstractContextManager[object]:
    raise MissingNameError("below_autograd")


@_private(
    "torch.autograd:Function._backward_cls",
    adapt=lambda _: lambda function, backward: setattr(function._backward_cls, "apply", backward),
)
def bind_backward(function: type, backward: Callable[..., Any]) -> None:
    """Spare autograd's engine from looking `backward` up on every call."""


@_private("torch:Tensor._base", adapt=lambda _: operator.attrgetter("_base"))
def view_base(tensor: Tensor) -> Tensor | None:
    return None


@contextmanager
def _stashed(key: str) -> Iterator[None]:
    is_outermost = not torch._C._is_key_in_tls(key)
    torch._C._stash_obj_in_tls(key, True)
    try:
        yield
    finally:
        if is_outermost:
            torch._C._remove_obj_from_tls(key)


@_private(
    "torch._C:_remove_obj_from_tls",
    "require_kernels does not cover a backward pass on a GPU",
    adapt=lambda _: _stashed,
)
def thread_flag(key: str) -> AbstractContextManager[object]:
    """Sets a flag that autograd's own threads inherit, as they do not a context variable."""
    return nullcontext()


@_private("torch._C:_is_key_in_tls", "require_kernels does not cover a backward pass on a GPU")
def has_thread_flag(key: str) -> bool:
    return False


@_private("torch:_assert_async", "a traced sparse op words its errors less well")
def assert_traceably(condition: Tensor, message: str) -> None:
    condition.new_zeros(1).gather(0, condition.logical_not().long().view(1))


@_private(
    "torch.fx.experimental._config:backed_size_oblivious",
    "a model captured with a size of 1 may serve no other",
    lambda _: (
        lambda: pkgutil.resolve_name("torch.fx.experimental._config").patch(
            backed_size_oblivious=True
        )
    ),
)
def sizes_may_be_one() -> AbstractContextManager[object]:
    """By default tracing fixes a size of 1, and assumes that other sizes are never 1."""
    return nullcontext()


@_private(
    "torch._dispatch.python:enable_python_dispatcher",
    "some linear layers of a graph with free sizes may stay unfused",
)
def python_kernels() -> AbstractContextManager[object]:
    """Those that tracing uses. The native matmul of torch 2.11 refuses symbolic sizes."""
    return nullcontext()


@_private(
    "torch.export._unlift:_ok_to_generate_guards_fn",
    "no model can be captured below a folder named after torchao or executorch",
    lambda _: (
        lambda: mock.patch("torch.export._unlift._ok_to_generate_guards_fn", return_value=True)
    ),
)
def size_guards_wherever_called() -> AbstractContextManager[object]:
    """Export leaves them out if certain names are in the path of any file on the stack."""
    return nullcontext()


@_private(
    "torch.compiler:_is_exporting_flag",
    "state that a model reads only while it is traced is not followed",
    lambda _: (
        lambda: mock.patch.multiple(
            torch.compiler, _is_compiling_flag=True, _is_exporting_flag=True
        )
    ),
)
def as_if_exporting() -> AbstractContextManager[object]:
    return nullcontext()


def _without_guards(choose: Callable[..., Any]) -> Callable[..., Any]:
    def by_the_example(*args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get("input")  # torch 2.11 names it.
        sizes = getattr(getattr(x, "fake_mode", None), "shape_env", None)
        with sizes.suppress_guards() if sizes else nullcontext():
            return choose(*args, **kwargs)

    return by_the_example


def _patch_convolution_choices(_: Any) -> Callable[[], AbstractContextManager[object]]:
    names = ("_select_conv_backend", "_conv_determine_backend_memory_format")
    patched: Any = {name: _without_guards(getattr(torch._C, name)) for name in names}
    return lambda: mock.patch.multiple(torch._C, **patched)


@_private(
    "torch._C:_select_conv_backend",
    "a convolutional model may need a capture for a batch of 1 and another for more",
    _patch_convolution_choices,
)
def convolutions_of_any_size() -> AbstractContextManager[object]:
    """Tracing asks which library would run a convolution, and ties the graph to the answer."""
    return nullcontext()


def _patch_slice_bounds(resolve: Callable[..., Any]) -> Callable[[], AbstractContextManager[Any]]:
    def by_the_example(size: Any, index: Any) -> Any:
        bound = resolve(size, index)
        if bound is None:
            with suppress(RuntimeError):  # It does depend on the data.
                start = index + size if index < 0 else index
                # Export turns min and max into expressions, which the caller could not compare.
                bound = 0 if start < 0 else size if start > size else start
        return bound

    if torch.__version__ >= "2.13":
        return nullcontext
    return lambda: mock.patch("torch._subclasses.fake_impls._compute_slice_index", by_the_example)


@_private(
    "torch._subclasses.fake_impls:_compute_slice_index",
    "a model that slices along a free size may run unoptimised",
    _patch_slice_bounds,
)
def slices_of_known_size() -> AbstractContextManager[object]:
    """Torch 2.11 takes the size of `x[-1:]` to depend on the data, if x may be empty."""
    return nullcontext()


@contextmanager
def _with_python_kernel(op: Any, stand_in: Callable[..., Any]) -> Iterator[None]:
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


@_private(
    "torch:ops.aten.linear.default._dispatch_cache",
    "some models need a capture for a batch of 1 and another for more, or one for each length",
    lambda _: _with_python_kernel,
)
def traced_through(op: Any, stand_in: Callable[..., Any]) -> AbstractContextManager[object]:
    """Tracing takes a composite op's result from `stand_in`, unless that is NotImplemented."""
    return nullcontext()


_TICKS = itertools.count()


@_private("torch._C:_dynamo.guards.dict_version")
def dict_version(dictionary: dict[Any, Any]) -> int:
    """A number that changes whenever the dictionary does."""
    return next(_TICKS)


# Tensors and their memory.


@_private(
    "torch:Tensor._cdata", "there is no call shortcut", lambda _: operator.attrgetter("_cdata")
)
def implementation_address(tensor: Tensor) -> int:
    raise MissingNameError("implementation_address")


@_private(
    "torch._C:_data_address",
    adapt=lambda start: (
        getattr(Tensor, "const_data_ptr", None)
        or (lambda tensor: start(tensor) + tensor.storage_offset() * tensor.itemsize)
    ),
)
def read_address(tensor: Tensor) -> int:
    """`data_ptr`, but not counted as a write to a copy-on-write storage."""
    return int(getattr(tensor, "const_data_ptr", tensor.data_ptr)())


def _second_storage(_: object) -> Callable[[UntypedStorage], UntypedStorage]:
    """c10/core/RefcountedDeleter.h has no Python binding. These calls keep the interpreter lock."""
    library = ctypes.PyDLL(torch._C.__file__)
    share = library._ZN3c1035newStorageImplFromRefcountedDataPtrERKNS_7StorageE
    wrap = library._Z15THPStorage_WrapN3c107StorageE

    class Storage(ctypes.Structure):
        """One pointer, padded so that ctypes too has it returned in memory."""

        _fields_ = (("words", ctypes.c_void_p * 3),)

    share.restype, wrap.restype = Storage, ctypes.py_object
    return lambda given: wrap(ctypes.byref(share(ctypes.byref(ctypes.c_void_p(given._cdata)))))


@_private("torch:UntypedStorage._cdata", "only warm_up gets a model served", _second_storage)
def second_storage(storage: UntypedStorage) -> UntypedStorage:
    """Another owner of the same memory, which is freed only once both have let go of it."""
    return storage


@_private(
    "torch:Tensor._version",
    "a write that is taken back while the weights are packed may be missed",
    lambda _: operator.attrgetter("_version"),
)
def version(tensor: Tensor) -> int:
    return 0


@_private("torch:Tensor._indices", "hashed_linear takes a COO input only if it is coalesced")
def unchecked_indices(matrix: Tensor) -> Tensor:
    return matrix.indices()


@_private(
    "torch._C:_dynamo.guards.TensorGuards",
    adapt=lambda guards: (
        lambda *tensors: guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    ),
)
def layout_check(*tensors: Tensor) -> Callable[..., bool]:
    """A test that is true only of tensors like these, under the same modes, such as autocast."""
    return lambda *_: False


@_private("torch._C:_dynamo.guards._empty_strided_cpu")
def empty_strided_cpu(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Torch's own skips the dispatcher, and so takes half the time."""
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


# The processor and its libraries.


def cpu_features() -> set[str]:
    """Such as avx512_vnni, or Arm's dot."""
    return {name for name, found in torch.cpu.get_capabilities().items() if found is True}


@_private(
    "torch:ops.mkldnn._linear_pointwise.default",
    adapt=lambda linear: lambda x, weight: linear(x, weight, None, "none", [], ""),
)
def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch.nn.functional.linear(x, weight)


for _name in NAMES:
    del globals()[_name]  # Until `__getattr__` is asked for it.
