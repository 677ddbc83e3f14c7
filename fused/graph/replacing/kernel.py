"""What a graph calls in place of the reference: the user's kernel, where it has been seen to agree.

A graph serves sizes that nobody has tried, so the first call with each is a check.
"""

from collections.abc import Hashable, Sequence
from functools import partial
from inspect import Signature
from typing import Any

import torch
from torch import Tensor, nn

from fused import torch_compat
from fused.errors import UsageError
from fused.graph.callables.arguments import Arguments, named
from fused.graph.callables.passing import Function, passing
from fused.graph.callables.signatures import name_of_callable, op_behind
from fused.graph.following.follower import warn_the_caller
from fused.graph.following.trial_run import activity
from fused.graph.nodes.values import UserKernel, dtype_name
from fused.graph.replacing.verdict import Verdict, judge, results_in
from fused.graph.tracing.guards import FallbackWarning
from fused.launch import tracing

_MOST_KEPT = 4096


class CheckedKernel(UserKernel):
    """It is called with a value for each of the reference's parameters."""

    def __init__(self, reference: Function, kernel: Function, signature: Signature) -> None:
        self.reference, self.kernel, self.signature = reference, kernel, signature
        self.name, self.reference_name = name_of_callable(kernel), name_of_callable(reference)
        self._is_op = op_behind(kernel) is not None
        # Passes know ops by their names, and this one must not pass for torch's.
        self.__name__ = self.name if "." in self.name else f"{self.name}()"
        self._ways: dict[Hashable, Function] = {}
        self._has_warned = False

    def __call__(self, *values: Any) -> Any:
        tensors = tracing.tensors_in(values)
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if is_traced or not _are_plain(tensors):
            # Only an op stays in a trace. Other code might read memory that is not there.
            is_kept = is_traced and self._is_op and not torch_compat.are_transforms_active()
            is_kept &= not activity.is_watching  # Our own tracing, as for ONNX, wants the formula.
            return self.passing(self.kernel if is_kept else self.reference, values)(*values)
        if (way := self._ways.get(_key_of(values))) is not None:
            return way(*values)
        verdict = self.judge(values)
        way = self.settle(values, verdict)
        if verdict.fault and not self._has_warned:
            self._has_warned = True
            warn_the_caller(
                f"{self.reference_name} runs in place of {self.name} on such arguments: "
                f"{self.describe(values, verdict)}",
                FallbackWarning,
            )
        if verdict.fault or verdict.strides or tracing.needs_gradients(tensors):
            return way(*values)
        return verdict.result

    def passing(self, function: Function, values: Sequence[Any]) -> Function:
        return passing(function, self._arguments(values))

    def judge(self, values: Sequence[Any]) -> Verdict:
        try:
            kernel = self.passing(self.kernel, values)
        except UsageError as error:
            return Verdict(str(error).removeprefix(f"{self.name} "))
        names = list(self.signature.parameters)
        return judge(self.passing(self.reference, values), kernel, values, names)

    def settle(self, values: Sequence[Any], verdict: Verdict) -> Function:
        """Decide how calls like this one are made from now on."""
        way = reference = self.passing(self.reference, values)
        if not verdict.fault:
            way = self.passing(self.kernel, values)
            way = partial(_laid_out, way, verdict.strides) if verdict.strides else way
            if verdict.lacks_backward:
                way = partial(_BorrowedBackward.apply, way, reference)
        if len(self._ways) >= _MOST_KEPT:
            self._ways = {}
        self._ways[_key_of(values)] = way
        return way

    def describe(self, values: Sequence[Any], verdict: Verdict) -> str:
        given = (each for each in self._arguments(values) if not each.is_default)
        words = ", ".join(f"{each.name}={_spelled(each.value)}" for each in given)
        return f"with {words}, {self.name} {verdict.fault}"

    def _arguments(self, values: Sequence[Any]) -> Arguments:
        parameters = self.signature.parameters.values()
        count = sum(each.kind is not each.KEYWORD_ONLY for each in parameters)
        keywords = dict(list(zip(self.signature.parameters, values, strict=True))[count:])
        return named([self.signature], values[:count], keywords)

    def __deepcopy__(self, memo: dict[int, Any]) -> "CheckedKernel":
        return self


def _are_plain(tensors: Sequence[Tensor]) -> bool:
    are_real = all(type(each) in (Tensor, nn.Parameter) for each in tensors)
    return are_real and not tracing.needs_plain_torch(tensors)


def _key_of(values: Sequence[Any]) -> Hashable:
    has_gradients = torch.is_grad_enabled()
    return torch_compat.is_any_autocast_enabled(), *[
        (x.shape, x.stride(), x.dtype, x.device, has_gradients and x.requires_grad)
        if isinstance(x, Tensor)
        else repr(x)
        for x in values
    ]


def _spelled(value: Any) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    strides = "" if value.is_contiguous() else f" with strides {list(value.stride())}"
    return f"{dtype_name(value.dtype)}{list(value.shape)}{strides}"


def _laid_out(kernel: Function, strides: Sequence[Sequence[int]], *values: Any) -> Any:
    """Later code may `view` the result, which works only with the reference's strides."""
    pairs = zip(results_in(kernel(*values)), strides, strict=True)
    results = tuple(each.new_empty_strided(each.shape, steps).copy_(each) for each, steps in pairs)
    return results if len(results) > 1 else results[0]


class _BorrowedBackward(torch.autograd.Function):
    """For a kernel that has no backward pass. The reference runs again, for its gradients."""

    @staticmethod
    def forward(ctx: Any, kernel: Function, reference: Function, *values: Any) -> Any:
        ctx.reference = reference
        ctx.others = {i: each for i, each in enumerate(values) if not isinstance(each, Tensor)}
        ctx.save_for_backward(*(None if i in ctx.others else x for i, x in enumerate(values)))
        result = kernel(*(x if i in ctx.others else x.detach() for i, x in enumerate(values)))
        # Autograd lets nothing write to a view that was made in here.
        results = tuple(each.detach() for each in results_in(result))
        return results if len(results) > 1 else results[0]

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        is_differentiated, needed = torch.is_grad_enabled(), ctx.needs_input_grad[2:]
        with torch.enable_grad():
            # Views, so that an argument that stands twice, or follows from another, counts once.
            values = [
                ctx.others[i] if i in ctx.others else saved.view_as(saved)
                for i, saved in enumerate(ctx.saved_tensors)
            ]
            pairs = zip(results_in(ctx.reference(*values)), upstream, strict=True)
            outputs, given = zip(*((y, g) for y, g in pairs if y.requires_grad), strict=True)
        sources = [each for each, is_needed in zip(values, needed, strict=True) if is_needed]
        found = iter(
            torch.autograd.grad(
                outputs, sources, given, allow_unused=True, create_graph=is_differentiated
            )
        )
        return None, None, *(next(found) if is_needed else None for is_needed in needed)
