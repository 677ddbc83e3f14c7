"""From a model and example inputs to a graph that also serves other sizes."""

import inspect
import io
import logging
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx import GraphModule
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from fused import torch_compat
from fused.errors import UsageError
from fused.graph.driver import graphs
from fused.graph.guards import GUARD, install_guards, pack_inputs
from fused.graph.nodes import set_example_size, value
from fused.graph.tidy import tidy

Model = nn.Module | ExportedProgram | Callable[..., Any]
Arguments = Sequence[Any] | torch.Tensor
Keywords = Mapping[str, Any] | None


class CaptureError(UsageError):
    """torch.export could not trace the model. The message has the cause and the user's line."""


def capture(
    model: Model, args: Arguments = (), kwargs: Keywords = None, *, dynamic: bool = True
) -> GraphModule:
    """Trace a model into ATen ops, without running it or changing it.

    The result shares the model's parameters and buffers, and is called like the model. With
    `dynamic`, every size that the model's own code leaves free stays free, even if it is 1 in
    the example. The graph is not functional: in-place ops and views stand as they were written.
    """
    if isinstance(model, ExportedProgram):
        captured, module, lost_backward = model.module(), None, None
    else:
        module = _as_module(model)
        with _CustomBackwardWatch() as watch:
            captured = trace(module, *examples(args, kwargs), dynamic).module
        lost_backward = watch.found
    install_guards(captured, module, lost_backward)
    for child in list(graphs(captured)):
        tidy(child.graph)
        child.recompile()
    pack_inputs(captured)
    return captured


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function
        # Export freezes the parameters of a module that is not a child.
        visible = [getattr(function, "__self__", None)]
        if inspect.isfunction(function):
            names = inspect.getclosurevars(function)
            visible += [*names.nonlocals.values(), *names.globals.values()]
        self.models = nn.ModuleList(item for item in visible if isinstance(item, nn.Module))


def _as_module(model: Any) -> nn.Module:
    if isinstance(model, type) or not callable(model):
        raise UsageError(f"expected a module or a function, got {model!r:.80}")
    return model if isinstance(model, nn.Module) else _Function(model)


def examples(args: Arguments, kwargs: Keywords) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Example inputs in the form that torch.export takes."""
    if isinstance(args, torch.Tensor):
        args = (args,)
    if not isinstance(args, tuple | list):
        raise UsageError(
            f"args must be a tuple of example inputs, got {type(args).__name__}; "
            "keyword inputs go in kwargs"
        )
    # Given one tensor twice, export would wire both uses to one input for good.
    return pytree.tree_map_only(  # type: ignore[no-any-return]
        torch.Tensor,
        lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad and tensor.is_leaf),
        (tuple(args), dict(kwargs or {})),
    )


@dataclass(frozen=True)
class Trace:
    program: ExportedProgram
    module: GraphModule


def trace(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic: bool = True
) -> Trace:
    """`torch.export.export`, as dynamic as the model allows, with errors that name the line."""
    try:
        inspect.signature(module.forward).bind(*args, **kwargs)
    except TypeError as error:
        raise UsageError(f"the example inputs do not fit the model's forward: {error}") from None
    _allow_hugging_face_caches(module)
    # Under no_grad, export would leave out the model's own no_grad blocks as redundant.
    with torch.set_grad_enabled(not torch.is_inference_mode_enabled()):
        # Each attempt asks less of the model's code. Only the last one's failure is the user's.
        if dynamic and any(map(_is_single, pytree.tree_leaves((args, kwargs)))):
            with suppress(Exception), _quiet_if_failing():
                return _trace_as_pair(module, args, kwargs)
            if torch.__version__ < "2.13":
                # There, choosing a kernel for masked attention asks whether the batch is 1.
                with suppress(Exception), _quiet_if_failing(), sdpa_kernel(SDPBackend.MATH):
                    return _trace_as_pair(module, args, kwargs)
        if dynamic:
            with suppress(Exception), _quiet_if_failing():
                return _trace_dynamic(module, args, kwargs)
        try:
            with _quiet_if_failing():
                program = torch.export.export(module, args, kwargs)
        except Exception as error:
            raise CaptureError(_describe_failure(error)) from error
    return Trace(program, program.module())


@contextmanager
def _quiet_if_failing() -> Iterator[None]:
    """A failing export prints whole graphs and logs tracebacks, before it raises the same error."""
    logger, held = logging.getLogger("torch._subclasses.fake_tensor"), io.StringIO()
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with redirect_stderr(held):
            yield
    finally:
        logger.disabled = was_disabled
    sys.stderr.write(held.getvalue())


def _trace_dynamic(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trace:
    args, kwargs = examples(args, kwargs)  # A failed export leaves its marks on the tensors.
    sizes: Any = ShapesCollection()
    for leaf in pytree.tree_leaves((args, kwargs)):
        if isinstance(leaf, torch.Tensor):
            sizes[leaf] = dict.fromkeys(range(leaf.ndim), Dim.AUTO)
    with torch_compat.sizes_may_be_one():
        program = torch.export.export(module, args, kwargs, dynamic_shapes=sizes)
    return Trace(program, program.module())


def _is_single(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.ndim > 1 and len(leaf) == 1


def _doubled(x: torch.Tensor) -> torch.Tensor:
    """Room for two samples that are each laid out as in x. Tracing reads no values."""
    extent = max(size * stride for size, stride in zip(x.shape[1:], x.stride()[1:], strict=True))
    pair = x.new_empty_strided((2, *x.shape[1:]), (extent, *x.stride()[1:]))
    return pair.requires_grad_(x.requires_grad)


def _trace_as_pair(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trace:
    """Trace a batch of 1 as a batch of 2, since views of a batch of 1 often tie the graph to it."""
    pair = pytree.tree_map(lambda x: _doubled(x) if _is_single(x) else x, (args, kwargs))
    traced = _trace_dynamic(module, *pair)
    leaves = pytree.tree_leaves((args, kwargs))
    getattr(traced.module, GUARD)(*leaves)  # Raises unless the graph also holds for 1.
    for node, leaf in zip(traced.module.graph.find_nodes(op="placeholder"), leaves, strict=True):
        if _is_single(leaf):
            set_example_size(value(node).shape[0], 1)
    return traced


def _allow_hugging_face_caches(module: nn.Module) -> None:
    """Decoders return their key-value cache, which export must be told how to take apart."""
    transformers = sys.modules.get("transformers")
    if transformers is not None and any(
        getattr(getattr(child, "config", None), "use_cache", False) for child in module.modules()
    ):
        from transformers.integrations.executorch import register_dynamic_cache_export_support

        register_dynamic_cache_export_support()


def summary(error: BaseException) -> str:
    """The first line of another library's error, which may run to pages."""
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0]


def _describe_failure(error: Exception) -> str:
    if isinstance(error, torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode):
        cause = "Python code depends on a tensor's values"
    else:
        cause = summary(error)
    lines = [f"cannot capture the model: {cause}"]
    ours = (Path(torch.__file__).parent, Path(__file__).parent, Path(inspect.__file__).parent)
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file = Path(frame.filename)
        if file.parent != ours[2] and not any(map(file.is_relative_to, ours[:2])):
            lines += [f"  at {frame.filename}:{frame.lineno}, in {frame.name}", f"    {frame.line}"]
            break
    lines.append(
        "Check that the model runs on these inputs. If it does, torch.compile(model, "
        "backend='fused') fuses the parts around what cannot be traced."
    )
    return "\n".join(lines)


class _CustomBackwardWatch(TorchFunctionMode):
    """Notices a torch.autograd.Function, of which export keeps only the forward."""

    found: str | None = None

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Forward-mode gradients are off inside a Function, and almost nowhere else.
        if not (torch.compiler.is_dynamo_compiling() or torch_compat.is_forward_gradient_enabled()):
            for frame, _ in traceback.walk_stack(None):
                if frame.f_code is torch.autograd.Function.apply.__code__:
                    self.found = frame.f_locals["cls"].__name__
        return function(*args, **(kwargs or {}))
