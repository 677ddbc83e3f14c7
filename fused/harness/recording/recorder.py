"""Counts and times calls by their kind, and keeps a sample of each kind."""

import threading
import time
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils.hooks import RemovableHandle

from fused.graph.callables.arguments import Arguments
from fused.harness.recording import calls
from fused.harness.recording.calls import Calls, Modes, RecordedCall
from fused.harness.recording.descriptions import details_of, key_of, name_rows, settings_of
from fused.harness.recording.samples import Sample
from fused.text.units import format_value


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class Recorder:
    def __init__(self) -> None:
        self.own_seconds = 0.0
        self._kinds: dict[Hashable, RecordedCall] = {}
        self._unkept = RecordedCall((), None, Modes.now(), {})
        self._bytes = 0
        self._thread, self._is_in_a_call = threading.get_ident(), False
        self._hooks: list[RemovableHandle] = []

    def note(
        self,
        call: Callable[[], Any],
        name: Callable[[], Arguments | None],
        module: nn.Module | None = None,
    ) -> Any:
        """Makes the call. One within another is part of that, and one that raises is left out."""
        if self._is_in_a_call or threading.get_ident() != self._thread:
            return call()
        entered, self._is_in_a_call = now(), True
        started = ended = entered
        try:
            kind, sample = self._kind_of(name(), module)
            started = now()
            try:
                result = call()
            finally:
                ended = now()
            if kind and sample:
                sample.untrack_written()
                kind.changes = sample.changed_object()
            if kind:
                kind.count += 1
                kind.seconds += ended - started
                self._watch_for_backward(kind, result)
            return result
        finally:
            self._is_in_a_call = False
            self.own_seconds += now() - entered - (ended - started)

    def _kind_of(
        self, arguments: Arguments | None, module: nn.Module | None
    ) -> tuple[RecordedCall | None, Sample | None]:
        if arguments is None:
            return None, None
        modes, settings = Modes.now(), {} if module is None else settings_of(module)
        values = tuple((each.name, key_of(each.value)) for each in arguments)
        key = values, modes, tuple(settings.items())
        if key in self._kinds:
            return self._kinds[key], None
        if len(self._kinds) >= calls.MOST_KINDS:
            return self._unkept, None
        sample = Sample(arguments, module)
        if self._bytes + sample.nbytes > calls.MOST_BYTES:
            return self._unkept, None
        self._bytes += sample.nbytes
        details = settings | details_of(arguments, modes)
        self._kinds[key] = RecordedCall(*sample.take(), modes, details)
        return self._kinds[key], sample

    def _watch_for_backward(self, kind: RecordedCall, result: Any) -> None:
        def count(_: Tensor) -> None:
            kind.backward_count += 1

        for each in pytree.tree_leaves(result) if torch.is_grad_enabled() else ():
            if isinstance(each, Tensor) and each.grad_fn is not None:
                self._hooks.append(each.register_hook(count))
                break

    def remove_hooks(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def calls(self, of: str, seconds: float) -> Calls:
        """`seconds` is what the run took."""
        kinds = sorted((k for k in self._kinds.values() if k.count), key=lambda k: -k.seconds)
        name_rows(kinds)
        within = sum(each.seconds for each in (*kinds, self._unkept))
        seconds = max(seconds - self.own_seconds, within, 1e-9)
        limits = f"{calls.MOST_KINDS} distinct calls and {format_value(calls.MOST_BYTES, 'bytes')}"
        found = Calls(of, (*kinds, self._unkept), seconds)
        return found.without([self._unkept], f"past the limits of {limits}")
