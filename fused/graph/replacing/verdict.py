"""Tries a kernel against its reference on one set of arguments, which it gets only copies of."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from fused.checking import arrays
from fused.checking.check import Check
from fused.checking.closeness import Reference, compare_results
from fused.checking.float64 import in_float64
from fused.checking.results import IncomparableError, Labelled, parts_of
from fused.errors import summary
from fused.graph.callables.passing import Function
from fused.graph.nodes.values import dtype_name
from fused.launch.tracing import needs_gradients, tensors_in


@dataclass(frozen=True)
class Verdict:
    fault: str = ""  # It follows the kernel's name. With none, the kernel agrees.
    error: Exception | None = None
    result: Any = None  # the kernel's
    strides: tuple[tuple[int, ...], ...] = ()  # of the reference's results, if the kernel's differ
    lacks_backward: bool = False


def judge(
    reference: Function, kernel: Function, values: Sequence[Any], names: Sequence[str]
) -> Verdict:
    with torch.no_grad():
        wanted, given = reference(*values), _copies(values)
        try:
            got = kernel(*given)
        except Exception as error:
            return Verdict(f"raises {summary(error)}", error.with_traceback(None))
        fault = (
            _written(values, given, names)
            or _unlike(got, wanted, given)
            or _difference(got, wanted, lambda: in_float64(reference)(*values))
        )
    if fault:
        return Verdict(fault)
    pairs = list(zip(results_in(got), results_in(wanted), strict=True))
    strides = (
        () if all(_lie_alike(*pair) for pair in pairs) else tuple(w.stride() for _, w in pairs)
    )
    if not (needs_gradients(tensors_in(values)) and any(w.is_floating_point() for _, w in pairs)):
        return Verdict(result=got, strides=strides)
    gradients = partial(_with_gradients, values=values, names=names)
    if (expected := gradients(reference)) is None or (found := gradients(kernel)) is None:
        return Verdict(result=got, strides=strides, lacks_backward=expected is not None)
    fault = _difference(found, expected, lambda: gradients(in_float64(reference)))
    return Verdict(fault, result=got, strides=strides)


def results_in(result: Any) -> Sequence[Any]:
    return result if isinstance(result, tuple | list) else (result,)


def share_memory(first: Sequence[Any], second: Sequence[Any]) -> bool:
    mine, theirs = (
        {each.untyped_storage().data_ptr() for each in tensors_in(side) if each.numel()}
        for side in (first, second)
    )
    return not mine.isdisjoint(theirs)


def _copies(values: Sequence[Any]) -> list[Any]:
    def copy_of(tensor: Tensor) -> Tensor:
        return arrays.copy_of(tensor) if arrays.is_array(tensor) else tensor.clone()

    return [copy_of(each.detach()) if isinstance(each, Tensor) else each for each in values]


def _written(values: Sequence[Any], given: Sequence[Any], names: Sequence[str]) -> str:
    for name, value, copy in zip(names, values, given, strict=True):
        if arrays.is_array(value) and not arrays.is_same(value, copy):
            return f"writes to {name}, which the model may still need"
    return ""


def _unlike(got: Any, wanted: Any, given: Sequence[Any]) -> str:
    """What the comparison of values would let pass, and the rest of the graph would not."""
    if (mine := _kind(got)) != (theirs := _kind(wanted)):
        return f"returns {mine}, not {theirs}"
    results = results_in(got)
    if any(share_memory([each], [*given, *results[:i]]) for i, each in enumerate(results)):
        return "returns memory that an argument or its other result has"
    return ""


def _kind(result: Any) -> str:
    if isinstance(result, tuple | list):
        return f"({', '.join(map(_kind, result))})"
    if type(result) is not Tensor or result.layout is not torch.strided:
        return f"a {type(result).__name__}"
    return f"{dtype_name(result.dtype)}{list(result.shape)} on {result.device}"


def _lie_alike(got: Tensor, wanted: Tensor) -> bool:
    axes = zip(wanted.shape, got.stride(), wanted.stride(), strict=True)
    return all(size < 2 or mine == theirs for size, mine, theirs in axes)


def _difference(got: Any, wanted: Any, exact: Callable[[], Any]) -> str:
    try:
        mine, theirs = parts_of(got), parts_of(wanted)
    except IncomparableError as reason:
        return f"returns {reason}"
    outcome = compare_results(mine, Reference(theirs))
    if outcome.check is Check.DIFFERS:
        with suppress(Exception):  # The reference may have no form in float64.
            outcome = compare_results(mine, Reference(theirs, exact=parts_of(exact())))
    return "" if outcome.check is Check.AGREES else f"is wrong: its {outcome.why}"


def _with_gradients(
    function: Function, values: Sequence[Any], names: Sequence[str]
) -> Labelled | None:
    """None if it has no backward pass."""
    given, leaves = _copies(values), {}
    for name, value, copy in zip(names, values, given, strict=True):
        if isinstance(value, Tensor) and value.requires_grad:
            leaves[f"gradient of {name}"] = copy.requires_grad_()
    generator = torch.Generator().manual_seed(0)
    # The caller's hooks, such as those of checkpointing, must not see what is saved here.
    with (
        suppress(Exception),
        warnings.catch_warnings(action="ignore"),
        saved_tensors_hooks(Tensor.detach, lambda saved: saved),
    ):
        result = function(*given)
        outputs = [each for each in results_in(result) if each.requires_grad]
        upstream = [
            (torch.randint(-64, 65, each.shape, generator=generator, device="cpu") / 32).to(each)
            for each in outputs
        ]
        found = torch.autograd.grad(outputs, list(leaves.values()), upstream, allow_unused=True)
        if any(each is not None for each in found):
            return Labelled({"result": result, **dict(zip(leaves, found, strict=True))})
    return None
