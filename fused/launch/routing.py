"""The first call with given shapes: checks it, plans it, runs it and teaches it to the shortcut."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fused.launch import autograd_node, settings, shortcut, tracing
from fused.launch.backend import Backend
from fused.launch.cpu import UNCACHED_BYTES
from fused.launch.errors import KernelUnavailableError
from fused.launch.kernel import Kernel
from fused.launch.layout import Operand, Output
from fused.launch.plan import LaunchPlan

if TYPE_CHECKING:
    from fused.launch.kernel_op import Computation, KernelOp

Args = tuple[Any, ...]


@dataclass(frozen=True)
class Route:
    backend: Backend
    kernel: Kernel


def find_backend(op: "KernelOp", args: Args) -> Backend | None:
    """Checks a call, whose sizes may be symbolic. None means that it takes the reference."""
    tensors = tracing.tensors_in(args)
    op.check(*args)
    if any(map(tracing.is_empty, tensors)):
        return None
    backend = settings.backend_for(tensors[0].device)
    one_device = all(tensor.device == tensors[0].device for tensor in tensors)
    if backend and one_device and op.is_served(*args) and not tracing.needs_plain_torch(tensors):
        return backend
    if settings.kernels_required():
        found = ", ".join(f"{tensor.dtype} on {tensor.device}" for tensor in tensors)
        raise KernelUnavailableError(f"{op.name}: no kernel serves this call ({found})")
    return None


def find_route(op: "KernelOp", args: Args) -> Route | None:
    """As `find_backend`, with the kernel ready to run."""
    if (backend := find_backend(op, args)) is None or (kernel := op.kernel(*args)) is None:
        return None
    try:
        backend.prepare(kernel)
    except KernelUnavailableError as error:
        if settings.kernels_required():
            raise
        backend.warn_once(error)
        return None
    return Route(backend, kernel)


def note_differentiable(op: "KernelOp", route: Route, args: Args) -> None:
    if route.backend.replayable:
        autograd_node.start_build()
        op.shortcut.remember(args, None, None)


def allocate_only(op: "KernelOp", args: Args) -> Any:
    """The fake implementation."""
    op.check(*args)
    if not op.is_served(*args):
        return op.reference(*args)
    return as_result(_allocate(op.outputs(*args), args))


def compute(op: "KernelOp", args: Args) -> Any:
    """The implementation below autograd."""
    result = op.shortcut.call(args, None, False)
    if result is not None and result is not True:
        return result
    if (route := find_route(op, args)) is not None:
        return launch(op, route, args)
    if not op.is_served(*args):
        return op.reference(*args)
    # The fake promised the kernel's layout, which the reference may not have.
    results = _allocate(op.outputs(*args), args)
    for wanted, computed in zip(results, as_tuple(op.reference(*args)), strict=True):
        if wanted is not None:
            wanted.copy_(computed)
    return as_result(results)


def launch(op: "KernelOp", route: Route, args: Args) -> Any:
    outputs = op.outputs(*args)
    results = _allocate(outputs, args)
    slots = tracing.tensors_in([*args, *results])
    _run(op, route, make_plan(op, route.kernel, args, outputs), slots, outputs, args, None)
    return as_result(results)


def compute_into(op: "KernelOp", args: Args, out: Any) -> Any:
    """The out= form. If the kernel cannot write straight to `out`, the result is copied."""
    inputs = tracing.tensors_in(args)
    targets = check_out(op, inputs, out)
    if is_compiling():
        return copy_out(op, op(*args), out)
    autocast = any(torch.is_autocast_enabled(device) for device in op.autocast_devices)
    if tracing.is_eager([*inputs, *targets]) and not autocast and (route := find_route(op, args)):
        outputs = [output for output in op.outputs(*args) if output is not None]
        _check_targets(op, targets, outputs, inputs[0].device)
        plan = make_plan(op, route.kernel, args, outputs)
        slots = [*inputs, *targets]
        if all(map(Output.is_layout_of, outputs, targets)) and not plan.outputs_overlap(slots):
            _run(op, route, plan, slots, outputs, args, out)
            torch.autograd.graph.increment_version(targets)
            return out
    return copy_out(op, op(*args), out)


def check_out(op: "Computation", inputs: Sequence[Tensor], out: Any) -> tuple[Tensor, ...]:
    """`out` as a tuple, if it is as many tensors as the op returns and may be written."""
    targets, expected = as_tuple(out), op.returns
    if len(targets) != expected or not all(isinstance(target, Tensor) for target in targets):
        wanted = "a tensor" if expected == 1 else f"a tuple of {expected} tensors"
        raise op.error(f"out must be {wanted}, but is a {type(out).__name__}")
    if tracing.needs_gradients([*inputs, *targets]):
        raise op.error("out= has no gradient, but an argument requires one; use torch.no_grad()")
    frozen = not is_compiling() and any(target.is_inference() for target in targets)
    if frozen and not torch.is_inference_mode_enabled():
        raise op.error("out is an inference tensor, which only inference mode may write")
    return targets


def copy_out(op: "Computation", result: Any, out: Any) -> Any:
    results = as_tuple(result)
    _check_targets(op, as_tuple(out), results, results[0].device)
    for target, computed in zip(as_tuple(out), results, strict=True):
        target.copy_(computed)
    return out


def operands_of(args: Args, outputs: Sequence[Output | None]) -> list[Any]:
    """The outputs and then the arguments, with Operands for tensors."""
    slots = count()
    operands = [
        Operand(next(slots), tuple(arg.shape), arg.stride(), arg.dtype)
        if isinstance(arg, Tensor)
        else arg
        for arg in args
    ]
    results = [o and Operand(next(slots), tuple(o.shape), o.strides, o.dtype) for o in outputs]
    return [*results, *operands]


def make_plan(
    op: "KernelOp", kernel: Kernel, args: Args, outputs: Sequence[Output | None]
) -> LaunchPlan:
    operands = operands_of(args, outputs)
    inputs = len(tracing.tensors_in(args))
    written = sum(result.span for result in operands[: len(outputs)] if result)
    bypass_cache = written >= UNCACHED_BYTES
    return LaunchPlan.of(kernel, op.fields(*operands), inputs, op.in_place, bypass_cache)


def _run(
    op: "KernelOp",
    route: Route,
    plan: LaunchPlan,
    slots: Sequence[Tensor],
    outputs: Sequence[Output | None],
    args: Args,
    out: Any,
) -> None:
    def error(complaint: str) -> Exception:
        op.explain(*args)
        return op.error(complaint)

    route.backend.run(plan, plan.gather(slots), error)
    if route.backend.replayable:
        library = route.backend.library(route.kernel)
        op.shortcut.remember(args, out, shortcut.describe(plan, library, outputs, slots))


def _check_targets(
    op: "Computation",
    targets: Sequence[Tensor],
    results: Sequence[Output | Tensor],
    device: torch.device,
) -> None:
    for target, result in zip(targets, results, strict=True):
        found = (tuple(target.shape), target.dtype, target.device)
        wanted = (tuple(result.shape), result.dtype, device)
        for what, has, needs in zip(("shape", "dtype", "device"), found, wanted, strict=True):
            if has != needs:
                raise op.error(f"out has {what} {has}, but the result has {what} {needs}")


def _allocate(outputs: Sequence[Output | None], args: Args) -> tuple[Tensor | None, ...]:
    device = tracing.tensors_in(args)[0].device
    return tuple(output.allocate(device) if output else None for output in outputs)


def as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def as_result(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)
