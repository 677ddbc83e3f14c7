"""From a model and example inputs to a graph that also serves other sizes."""

import copy
import inspect
import io
import logging
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr, suppress
from dataclasses import dataclass, replace
from itertools import chain
from keyword import iskeyword
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree

from fused import torch_compat
from fused.errors import UsageError, summary
from fused.graph.matching.driver import graphs
from fused.graph.matching.tidy import tidy
from fused.graph.nodes.effects import Effects
from fused.graph.nodes.values import set_example_size, value
from fused.graph.tracing.free_sizes import free_sizes
from fused.graph.tracing.guards import GUARD, Assumptions, install_guards, map_tensors, pack_inputs
from fused.graph.tracing.trace_watch import TraceWatch, zeros_at_padding

Model = nn.Module | ExportedProgram | Callable[..., Any]
Arguments = Sequence[Any] | torch.Tensor
Keywords = Mapping[str, Any] | None


class CaptureError(UsageError):
    """torch.export could not trace the model. The message has the cause and the user's line.

    Example:
        >>> try:
        ...     fused.fuse(lambda x: x + 1 if x.sum() > 0 else x, torch.randn(4))
        ... except fused.graph.CaptureError:
        ...     print("it branches on a value")
        it branches on a value
    """


def capture(
    model: Model,
    args: Arguments = (),
    kwargs: Keywords = None,
    *,
    dynamic: bool = True,
    keep_aliases: bool = False,
    keep_gradient_mode: bool = False,
    on_return: Callable[..., Any] | None = None,
) -> GraphModule:
    """Trace a model into ATen ops. `following` finds out whether they can stand in for it.

    The result shares the model's parameters and buffers, and is called like the model. With
    `dynamic`, every size that the model's own code leaves free stays free, even if it is 1 in
    the example. The graph is not functional: in-place ops and views stand as they were written.
    `on_return` is a forward hook, which runs before export tidies up after the model's code.
    """
    if isinstance(model, ExportedProgram):
        captured, packs = _guarded_module(model), True
        install_guards(captured, None)
    else:
        module = as_module(model)
        args, kwargs = (args, kwargs) if keep_aliases else examples(args, kwargs)
        with ExitStack() as stack:
            stack.enter_context(zeros_at_padding(module, torch.is_grad_enabled()))
            if on_return is not None:
                stack.enter_context(module.register_forward_hook(on_return))
            traced = trace(module, tuple(args), dict(kwargs or {}), dynamic, keep_gradient_mode)
        captured, watch = traced.module, traced.watch
        guard = install_guards(captured, module)
        minds_layout = watch.reads_layout or (watch.dropped_contiguous and _writes(captured))
        inputs = pytree.tree_leaves((args, kwargs or {}))
        guard.assumptions = Assumptions.of(
            inputs, minds_layout, watch.reads_requires_grad, watch.squeezes
        )
        guard.lost_backward, guard.fixed_sizes = watch.lost_backward, traced.fixed_sizes
        guard.loses_tensor_hook = watch.hooks_a_tensor
        guard.unchecked, guard.unhidden = watch.unchecked, watch.unhidden
        packs = not minds_layout
    for child in list(graphs(captured)):
        tidy(child.graph)
        child.recompile()
    if packs:
        pack_inputs(captured)
    return captured


def _writes(module: GraphModule) -> bool:
    """Whether it writes to a value that something else may read."""
    return any(any(map(Effects(g.graph).is_written, g.graph.nodes)) for g in graphs(module))


def _guarded_module(program: ExportedProgram) -> GraphModule:
    """With its size guards, which torch leaves out more readily than it says."""
    if not program.example_inputs and program.call_spec.in_spec is not None:
        specs = program.graph_signature.input_specs
        nodes = zip(specs, program.graph.find_nodes(op="placeholder"), strict=True)
        inputs = [value(node) for spec, node in nodes if spec.kind is InputKind.USER_INPUT]
        program = copy.copy(program)
        program.example_inputs = program.call_spec.in_spec.unflatten(inputs)
    with torch_compat.size_guards_wherever_called():
        module = program.module()
    if module.graph.find_nodes(op="placeholder") and not hasattr(module, GUARD):
        raise CaptureError(
            "cannot capture the model: torch gave its graph no size guards, so other inputs might "
            "get wrong answers; use torch.compile(model, backend='fused')"
        )
    return module


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function
        if inspect.isbuiltin(function):  # Such as torch.sin, which has no signature to read.
            self.forward = lambda *args, **kwargs: function(*args, **kwargs)
        # Export freezes the parameters of a module that is not a child.
        visible = [getattr(function, "__self__", None)]
        if inspect.isfunction(function):
            names = inspect.getclosurevars(function)
            visible += [*names.nonlocals.values(), *names.globals.values()]
        self.models = nn.ModuleList(item for item in visible if isinstance(item, nn.Module))


def as_module(model: Any) -> nn.Module:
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
    tree = tuple(args), dict(kwargs or {})
    return pytree.tree_map_only(torch.Tensor, detached, tree)  # type: ignore[no-any-return]


def detached(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad and tensor.is_leaf)


@dataclass(frozen=True)
class Trace:
    program: ExportedProgram
    module: GraphModule
    watch: TraceWatch
    fixed_sizes: str | None = None  # why no size is free


def trace(
    module: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    dynamic: bool = True,
    keep_gradient_mode: bool = False,
) -> Trace:
    """`torch.export.export`, as dynamic as the model allows, with errors that name the line.

    A function may have `fixed_axes`, which gives for its arguments the axes to leave as they are,
    by the id of each tensor. Fixed sizes trace several times faster.
    """
    fixed_axes = getattr(module.forward, "fixed_axes", _no_axes)
    try:
        inspect.signature(module.forward).bind(*args, **kwargs)
    except TypeError as error:
        raise UsageError(f"the example inputs do not fit the model's forward: {error}") from None
    allow_hugging_face_caches(module)
    # Under no_grad, export would leave out the model's own no_grad blocks as redundant.
    with_gradients = (
        torch.is_grad_enabled() if keep_gradient_mode else not torch.is_inference_mode_enabled()
    )
    with torch.set_grad_enabled(with_gradients), _named_keywords(module, kwargs):
        # Each attempt asks less of the model's code. A batch of 1 that fails as a pair is tied to
        # 1, which the guards say; the other failures are reported.
        has_single = any(map(_is_single, pytree.tree_leaves((args, kwargs))))
        if dynamic and has_single and not fixed_axes(args, kwargs):
            with suppress(Exception):
                return _trace_as_pair(module, args, kwargs)
            if torch.__version__ < "2.13":
                # There, choosing a kernel for masked attention asks whether the batch is 1.
                with suppress(Exception), sdpa_kernel(SDPBackend.MATH):
                    return _trace_as_pair(module, args, kwargs)
        fixed_sizes = None
        if dynamic:
            try:
                return _export(module, args, kwargs, dynamic=True, fixed_axes=fixed_axes)
            except Exception as error:
                fixed_sizes = (
                    "the model was captured for the example's sizes alone, since with free sizes "
                    f"tracing failed: {_cause_and_line(error)}"
                )
        try:
            return replace(_export(module, args, kwargs, dynamic=False), fixed_sizes=fixed_sizes)
        except CaptureError:
            raise
        except Exception as error:
            raise CaptureError(
                f"cannot capture the model: {_cause_and_line(error)}\nCheck that the model runs on "
                "these inputs. If it does, torch.compile(model, backend='fused') fuses the parts "
                "around what cannot be traced."
            ) from error


@contextmanager
def _named_keywords(module: nn.Module, kwargs: dict[str, Any]) -> Iterator[None]:
    """Export cannot free any size if an argument lands in `**kwargs`, so each is given a name."""
    forward, own = module.forward, vars(module).get("forward")
    signature = inspect.signature(forward)
    named = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    extra = [name for name in kwargs if name not in {parameter.name for parameter in named}]
    if not extra or not all(name.isidentifier() and not iskeyword(name) for name in extra):
        yield
        return

    def with_names(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    named += (inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in extra)
    with_names.__signature__ = signature.replace(parameters=named)  # type: ignore[attr-defined]
    vars(module)["forward"] = with_names
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own


@contextmanager
def quiet_if_failing() -> Iterator[None]:
    """A failing export prints whole graphs and logs tracebacks, before it raises the same error."""
    names = ("torch._subclasses.fake_tensor", "torch.fx.experimental.symbolic_shapes")
    loggers, held = (
        {logger: logger.disabled for logger in map(logging.getLogger, names)},
        io.StringIO(),
    )
    try:
        for logger in loggers:
            logger.disabled = True
        with redirect_stderr(held):
            yield
    finally:
        for logger, was_disabled in loggers.items():
            logger.disabled = was_disabled
    sys.stderr.write(held.getvalue())


def _no_axes(args: Any, kwargs: Any) -> Mapping[int, Collection[int]]:
    return {}


def _export(
    module: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    dynamic: bool,
    fixed_axes: Callable[[Any, Any], Mapping[int, Collection[int]]] = _no_axes,
) -> Trace:
    args, kwargs = map_tensors(detached, (args, kwargs))  # Export leaves its marks on tensors.
    sizes: Any = ShapesCollection()
    fixed = fixed_axes(args, kwargs)
    for leaf in pytree.tree_leaves((args, kwargs)):
        if isinstance(leaf, torch.Tensor):
            axes = (axis for axis, size in enumerate(leaf.shape) if size)
            sizes[leaf] = {axis: Dim.AUTO for axis in axes if axis not in fixed.get(id(leaf), ())}
    free = free_sizes() if dynamic else nullcontext()
    with quiet_if_failing(), free, TraceWatch() as watch, warnings.catch_warnings():
        # What the model writes is found, and undone, by `following`.
        warnings.filterwarnings("ignore", "The tensor attributes? .* assigned during export")
        program = torch.export.export(
            module, args, kwargs, dynamic_shapes=sizes if dynamic else None
        )
    return Trace(program, _guarded_module(program), watch)


def _is_single(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.ndim > 1 and len(leaf) == 1


def _doubled(x: torch.Tensor) -> torch.Tensor:
    """Room for two samples that are each laid out as in x. Tracing reads no values."""
    extent = max(size * stride for size, stride in zip(x.shape[1:], x.stride()[1:], strict=True))
    pair = x.new_empty_strided((2, *x.shape[1:]), (extent, *x.stride()[1:]))
    return pair.requires_grad_(x.requires_grad)


def _trace_as_pair(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trace:
    """Trace a batch of 1 as a batch of 2, since views of a batch of 1 often tie the graph to it."""
    pair = map_tensors(lambda x: _doubled(x) if _is_single(x) else x, (args, kwargs))
    traced = _export(module, *pair, dynamic=True)
    leaves = pytree.tree_leaves((args, kwargs))
    getattr(traced.module, GUARD)(*leaves)  # Raises unless the graph also holds for 1.
    for node, leaf in zip(traced.module.graph.find_nodes(op="placeholder"), leaves, strict=True):
        if _is_single(leaf):
            set_example_size(value(node).shape[0], 1)
    return traced


def allow_hugging_face_caches(module: nn.Module) -> None:
    """Decoders return their key-value cache, which export must be told how to take apart."""
    transformers = sys.modules.get("transformers")
    if transformers is not None and any(
        getattr(getattr(child, "config", None), "use_cache", False) for child in module.modules()
    ):
        from transformers.integrations.executorch import register_dynamic_cache_export_support

        register_dynamic_cache_export_support()


def _cause_and_line(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode):
        cause = "Python code depends on a tensor's values"
        if any(frame.name == "_detect_is_causal_mask" for frame in frames):
            cause += ", to tell whether the mask is causal; pass is_causal=True or False"
    elif kind := re.search(r"Found <class '(.*?)'> in output", str(error)):
        fix = "pass use_cache=False" if kind[1].endswith("Cache") else "return tensors instead"
        cause = f"it returns a {kind[1]}, which torch.export cannot take apart; {fix}"
    else:
        cause = summary(error)
    # The user's line, or for a model that is all torch's, the layer's.
    in_layers = (frame for frame in frames[::-1] if _is_in_a_layer(frame.filename))
    frame = next(chain((f for f in frames[::-1] if _is_the_user_s(f.filename)), in_layers), None)
    if frame is None:
        return cause
    return f"{cause}\n  at {frame.filename}:{frame.lineno}, in {frame.name}\n    {frame.line}"


def _is_the_user_s(name: str) -> bool:
    file, ours = Path(name), (Path(torch.__file__).parent, Path(__file__).parents[1])
    is_generated = name.startswith(("<string>", "<eval_with_key>"))
    is_standard = file.parent == Path(inspect.__file__).parent
    return not (is_generated or is_standard or any(map(file.is_relative_to, ours)))


def _is_in_a_layer(name: str) -> bool:
    return Path(name).parent == Path(nn.modules.__file__).parent and Path(name).stem != "module"
