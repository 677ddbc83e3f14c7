"""Runs a function on tensors that hold expressions in place of data.

It listens below autocast and torch's composite ops, so every spelling of an op arrives as one. An
op that is not known is refused, whatever its operands, and so nothing is computed once and frozen.
"""

import contextlib
import functools
import linecache
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fused import torch_compat
from fused.formula import aten, shaping
from fused.formula.errors import FormulaError, RefusedError, UnservedError
from fused.formula.expressions import Expr, Free, Shape, Size, apply, make, size_of
from fused.formula.formulas import TYPES
from fused.formula.parts import Result
from fused.formula.primitives import TRUTHS

_HALVES = {torch.bfloat16: "bfloat16", torch.float16: "float16"}
_FILLS = {"empty": 0, "zeros": 0, "ones": 1, "full": None, "scalar_tensor": None}
# What these give follows from their arguments, so it is computed once, and is an input.
_TABLES = ("arange", "linspace")
_OUR_FOLDERS = ("dispatching", "formula", "graph", "launch", "ops")
_NOT_THE_USERS = (
    str(Path(torch.__file__).parent),
    *(str(Path(__file__).parents[1] / name) for name in _OUR_FOLDERS),
)
_UNKNOWN = (
    "a kernel has only elementwise maths, reductions over trailing axes, and slices and joins "
    "along the last axis"
)
_REASONS = {"_local_scalar_dense": "a tensor's value cannot be used in Python; use torch.where"}


class Traced(Tensor):
    expr: Expr
    # Whether it was cast to a half type. That is rounded only if it is widened again.
    is_narrowed = False
    # Whether it is an input, or shares memory with another value.
    is_aliased = False

    @staticmethod
    def of(expr: Expr, dtype: torch.dtype, device: torch.device) -> "Traced":
        sizes = list(map(size_of, expr.shape))
        traced = Tensor._make_wrapper_subclass(Traced, sizes, dtype=dtype, device=device)
        traced.expr = expr
        return traced

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise FormulaError("a tensor from inside a kernel's function was used outside it")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a {self.dtype} tensor of shape {tuple(self.shape)}, whose kernel is being made>"

    def tolist(self, *_: Any, **__: Any) -> Any:
        return torch.ops.aten._local_scalar_dense(self)  # which is refused

    numpy = __array__ = tolist


def where_the_user_is() -> str:
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not (file := frame.f_code.co_filename).startswith(_NOT_THE_USERS):
            return f"{file}:{line}\n    {linecache.getline(file, line).strip()}".rstrip()
    return "an unknown line"


class Tracer(TorchDispatchMode):
    """`inputs` are the real tensors that were used. `muted` keeps our work from an observer."""

    def __init__(self, name: str, muted: contextlib.AbstractContextManager[Any] | None = None):
        super().__init__()
        self.inputs: list[Tensor] = []
        self._name, self._muted = name, muted or contextlib.nullcontext()
        self._held: dict[int, Expr] = {}
        self._free: dict[Any, Free] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first op imports it, which takes seconds.

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """No other tracer, and no hook of autograd's, sees what happens in this block."""
        cached = torch.is_autocast_cache_enabled()
        with (
            torch_compat.without_modes(),
            torch.inference_mode(False),
            torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: None),  # type: ignore[arg-type,return-value]
            contextlib.ExitStack() as stack,
        ):
            stack.callback(torch.set_autocast_cache_enabled, cached)
            torch.set_autocast_cache_enabled(False)
            with self:
                yield

    def stand_in(self, tensor: Tensor, shape: Shape | None = None) -> Traced:
        """For an input, whose number is its place in `inputs`."""
        if tensor.dtype not in TYPES:
            raise UnservedError
        shape = tuple(map(self._size, tensor.shape)) if shape is None else shape
        expr = make("input", attr=(len(self.inputs), tensor.dtype), shape=shape)
        self.inputs.append(tensor)
        traced = Traced.of(expr, tensor.dtype, tensor.device)
        traced.is_aliased = True
        return traced

    def result(self, tensor: Tensor) -> Result:
        expr = self._expr(tensor)
        if not (tensor.dtype.is_floating_point or tensor.dtype == torch.bool):
            raise RefusedError(f"it returns {tensor.dtype}, and a kernel gives floats or bools")
        if expr.op == "unfolded":
            raise RefusedError("it returns a reshaped tensor; reshape outside the function")
        return Result(expr, tensor.dtype)

    def _size(self, size: Any) -> Size:
        if isinstance(size, int) or size.node.expr.is_number:
            return int(size)
        return self._free.setdefault(size.node.expr, Free(size, is_symbol=True))

    def _expr(self, tensor: Tensor) -> Expr:
        if not isinstance(tensor, Traced):
            if id(tensor) not in self._held:
                self._held[id(tensor)] = self.stand_in(tensor).expr
            return self._held[id(tensor)]
        if tensor.expr.op == "untraced":
            raise RefusedError(f"it uses a result of {tensor.expr.attr} that only torch computes")
        return tensor.expr

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "prim":  # A fake tensor is asked for its device or its layout.
            return op(*args)
        with self._muted:
            try:
                return self._run(op, args, kwargs or {})
            except RefusedError as refusal:
                raise FormulaError(
                    f"{self._name} cannot be one kernel: {op._opname}: {refusal}\n"
                    f"  at {where_the_user_is()}"
                ) from None

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not torch_compat.is_forward_gradient_enabled():
            raise RefusedError("a kernel would lose the backward pass of an autograd Function")
        name, is_in_place = _name_of(op)
        if "out" in kwargs or (is_in_place and getattr(args[0], "is_aliased", True)):
            raise RefusedError("it writes to an input or to a view; return the new value instead")
        if name in _TABLES:
            return op(*args, **kwargs)
        if name == "lift_fresh" and args[0].dim() == 0:
            return _filled((), args[0].item(), args[0].dtype, args[0].device)
        if name.removeprefix("new_").removesuffix("_like") in _FILLS:
            return self._fill(name, args, kwargs)
        tensors = _tensors_in([*args, *kwargs.values()])
        rule = _RULES.get(name)
        if rule is None or not tensors:
            raise RefusedError(_REASONS.get(name, _UNKNOWN))
        dtypes = _result_types(op, name, args, kwargs, tensors)
        self._check_types(name, dtypes[0], tensors, args)
        args, kwargs = _with_stored_scalars(name, args, kwargs, tensors[0].dtype)
        operands = [self._operand(arg, name, dtypes[0]) for arg in args]
        named = {key: self._operand(arg, name, dtypes[0]) for key, arg in kwargs.items()}
        try:
            found = rule(*operands, **named)
        except TypeError as error:
            raise RefusedError(f"its form {op._overloadname} is not known") from error
        if not found:  # The parts of an empty axis.
            raise UnservedError
        device = max(tensors, key=lambda tensor: tensor.device.type != "cpu").device
        if not isinstance(found, tuple | list):
            result = self._wrapped(op, found, dtypes[0], device, tensors[0])
            return _written(args[0], result) if is_in_place else result
        missing = make("untraced", attr=name, shape=found[0].shape)
        return type(found)(
            self._wrapped(op, each or missing, dtypes[min(k, len(dtypes) - 1)], device, tensors[0])
            for k, each in enumerate(found)
        )

    def _operand(self, arg: Any, name: str, result: torch.dtype) -> Any:
        if isinstance(arg, list | tuple):
            return [self._operand(each, name, result) for each in arg]
        if isinstance(arg, torch.SymInt):
            return self._size(arg) if name in _TAKE_SIZES else int(arg)
        if not isinstance(arg, Tensor):
            return float(arg) if isinstance(arg, torch.SymFloat) else arg
        expr = self._expr(arg)
        if expr.op == "unfolded" and name not in _TAKE_UNFOLDED:
            raise RefusedError(
                "of a last axis that was split off, only single columns can be taken"
            )
        is_joined = name in ("cat", "stack")
        if getattr(arg, "is_narrowed", False) and (result != arg.dtype or is_joined):
            return _onto(expr, lambda x: apply(_HALVES[arg.dtype], x))
        return expr

    def _check_types(self, name: str, dtype: torch.dtype, tensors: list[Tensor], args: Any) -> None:
        """Whole numbers are held as floats, so they may take part only where that is exact."""
        if name in shaping.SHAPING:
            return
        if dtype.is_floating_point and dtype not in TYPES and tensors[0].dim() > 0:
            raise RefusedError(f"a kernel computes in float32, and this is {dtype}")
        whole = [x for x in tensors if not x.dtype.is_floating_point and x.dtype != torch.bool]
        if dtype == torch.bool:
            is_small = all(abs(arg) < 2**24 for arg in args if isinstance(arg, int))
            is_exact = not whole or (len(whole) == 1 and is_small)
        else:
            counts = name in ("sum", "_to_copy") and tensors[0].dtype == torch.bool
            is_exact = dtype.is_floating_point or (counts and dtype != torch.uint8)
        if not is_exact or dtype.is_complex:
            raise RefusedError(
                f"a kernel has no arithmetic on {whole[0].dtype if whole else dtype}"
            )

    def _wrapped(
        self, op: Any, expr: Expr, dtype: torch.dtype, device: torch.device, first: Tensor
    ) -> Traced:
        name = _name_of(op)[0]
        is_moved = name in shaping.SHAPING or expr.op == "untraced"
        if dtype == torch.bool and not is_moved and expr.op not in TRUTHS:
            expr = _onto(expr, aten.truth)
        if not torch.is_grad_enabled() and expr.op != "untraced":
            expr = _onto(expr, aten.detach)
        traced = Traced.of(expr, dtype, device)
        is_cast = name == "_to_copy" and dtype != first.dtype and dtype in _HALVES
        is_kept = is_moved and dtype == first.dtype and getattr(first, "is_narrowed", False)
        is_kept &= name not in ("cat", "stack")
        traced.is_narrowed = is_cast or is_kept
        if op.is_view and isinstance(first, Traced):
            first.is_aliased = True
        traced.is_aliased = op.is_view
        return traced

    def _fill(self, name: str, args: Any, kwargs: dict[str, Any]) -> Traced:
        stem = name.removeprefix("new_").removesuffix("_like")
        value = args[-1] if _FILLS[stem] is None else _FILLS[stem]
        model = args[0] if stem != name else None
        if name.endswith("_like"):
            shape = args[0].expr.shape if isinstance(model, Traced) else self._expr(args[0]).shape
        else:
            sizes = () if name == "scalar_tensor" else args[stem != name]
            shape = tuple(map(self._size, sizes))
        usual = torch.get_default_dtype() if stem != "full" else torch.tensor(value).dtype
        dtype = kwargs.get("dtype") or (usual if model is None else model.dtype)
        device = kwargs.get("device") or (torch.device("cpu") if model is None else model.device)
        return _filled(shape, value, dtype, device)


def _filled(shape: Shape, value: Any, dtype: torch.dtype, device: torch.device) -> Traced:
    return Traced.of(shaping.expanded(aten.number(_stored(value, dtype)), shape), dtype, device)


def _stored(value: Any, dtype: torch.dtype) -> Any:
    return torch.tensor(value, dtype=torch.float64).to(dtype).item()


def _onto(expr: Expr, function: Callable[[Expr], Expr]) -> Expr:
    if expr.op == "unfolded":
        return make("unfolded", [function(expr.args[0])], shape=expr.shape)
    return function(expr)


def _written(target: Traced, value: Traced) -> Traced:
    if value.expr.shape != target.expr.shape and value.shape != target.shape:
        raise RefusedError("the result does not fit the tensor that it is written to")
    # Under no_grad, autograd does not learn of the write.
    target.expr = (
        value.expr if torch.is_grad_enabled() else apply("through", value.expr, target.expr)
    )
    target.is_narrowed = False
    return target


def _tensors_in(args: Sequence[Any]) -> list[Tensor]:
    nested = (arg if isinstance(arg, list | tuple) else [arg] for arg in args)
    return [each for group in nested for each in group if isinstance(each, Tensor)]


@functools.cache
def _name_of(op: Any) -> tuple[str, bool]:
    """And whether it works in place."""
    name = op._opname if op.namespace == "aten" else f"{op.namespace}.{op._opname}"
    return name.removesuffix("_"), name.endswith("_")


def _result_types(
    op: Any, name: str, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]
) -> list[torch.dtype]:
    """Torch itself says, from tensors of one element. It also checks the other arguments."""
    if name == "_to_copy":
        if kwargs.get("device") not in (None, tensors[0].device):
            raise RefusedError("it moves a tensor to another device")
        return [kwargs.get("dtype") or tensors[0].dtype]
    if name == "view" and op._overloadname == "dtype":
        raise RefusedError("a kernel cannot reinterpret bits")
    if name in shaping.SHAPING:
        return [functools.reduce(torch.promote_types, (x.dtype for x in tensors))]
    if name in aten.SIZED:
        return [tensors[0].dtype]
    if name in ("_softmax", "_log_softmax") and args[2]:
        return [torch.float32]

    def small(arg: Any) -> Any:
        if isinstance(arg, Tensor):
            return torch.ones((1,) * arg.dim(), dtype=arg.dtype, device="cpu")
        return (
            1 if isinstance(arg, torch.SymInt) else 1.0 if isinstance(arg, torch.SymFloat) else arg
        )

    named = {key: small(arg) for key, arg in kwargs.items()}
    if name in ("var", "std", "var_mean", "std_mean"):
        named["correction"] = 0  # With one element, torch would warn.
    found = op(*map(small, args), **named)
    return [each.dtype for each in (found if isinstance(found, tuple) else [found])]


def _with_stored_scalars(
    name: str, args: Any, kwargs: dict[str, Any], dtype: torch.dtype
) -> tuple[Any, dict[str, Any]]:
    if name == "nan_to_num":
        limit = torch.finfo(dtype).max if dtype.is_floating_point else 0
        given = zip([*args[1:], None, None, None], (0, limit, -limit), strict=False)
        return [args[0], *(usual if value is None else value for value, usual in given)], kwargs
    if name in aten.ROUNDS_SCALARS and dtype in _HALVES:
        return [
            _stored(arg, dtype) if isinstance(arg, int | float) else arg for arg in args
        ], kwargs
    return args, kwargs


_RULES: dict[str, Callable[..., Any]] = {
    **aten.ELEMENTWISE,
    **aten.ALONG_ROWS,
    **aten.SIZED,
    **shaping.SHAPING,
    "_to_copy": lambda x, **_: x,
}
_TAKE_SIZES = {*shaping.SHAPING, *aten.SIZED}
_TAKE_UNFOLDED = {"select", "unbind", "slice", "split", "split_with_sizes", "_to_copy", "clone"}
