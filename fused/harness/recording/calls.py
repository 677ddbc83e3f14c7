"""What was recorded, as an object that prints itself."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, overload

import torch
from torch import nn

from fused.graph.callables.arguments import Argument
from fused.graph.tracing.guards import autocast_state
from fused.text.tables.html import to_html
from fused.text.tables.layout import Layout, Table
from fused.text.tables.terminal import to_text
from fused.text.units import count, format_value

MOST_KINDS, MOST_BYTES = 100, 1 << 30


@dataclass(frozen=True)
class Modes:
    """The state of torch that a call was made in."""

    has_gradients: bool
    is_inference: bool
    autocast: tuple[tuple[str, torch.dtype], ...]

    @classmethod
    def now(cls) -> "Modes":
        autocast = tuple(autocast_state().items())
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast)

    @contextmanager
    def again(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self.is_inference))
            stack.enter_context(torch.set_grad_enabled(self.has_gradients))
            for device, dtype in self.autocast:
                stack.enter_context(torch.autocast(device, dtype))
            yield


@dataclass(eq=False, repr=False)
class RecordedCall:
    """All calls that are alike in their shapes, strides, dtypes and scalars."""

    arguments: tuple[Argument, ...]  # with copies of the first call's values
    module: nn.Module | None  # a copy that shares the parameters
    modes: Modes
    details: Mapping[str, str]  # what else may tell it from another
    name: str = ""
    count: int = 0
    seconds: float = 0  # of them all, within the run
    backward_count: int = 0  # how many of them the run took a gradient through
    changes: str = ""  # the class of an argument that it gives other tensors, such as a cache

    def __repr__(self) -> str:
        return f"<{count(self.count, 'call')} on {self.name}>"


@dataclass(frozen=True, repr=False)
class Calls(Sequence[RecordedCall]):
    """The distinct calls of one op, the most costly first."""

    of: str
    kinds: tuple[RecordedCall, ...]
    run_seconds: float  # less what recording cost
    # The calls that are counted and timed, but have no row. The notes say why.
    other_count: int = 0
    other_seconds: float = 0
    notes: tuple[str, ...] = ()

    @property
    def share(self) -> float:
        """Of the run's time."""
        return (sum(each.seconds for each in self.kinds) + self.other_seconds) / self.run_seconds

    def without(self, kinds: Sequence[RecordedCall], why: str) -> "Calls":
        number, seconds = sum(k.count for k in kinds), sum(k.seconds for k in kinds)
        share = seconds / self.run_seconds
        note = f"No row for {count(number, 'call')} ({share:.1%} of the run) {why}."
        return replace(
            self,
            kinds=tuple(each for each in self.kinds if each not in kinds),
            other_count=self.other_count + number,
            other_seconds=self.other_seconds + seconds,
            notes=(*self.notes, note) if number else self.notes,
        )

    def repeatable(self) -> "Calls":
        """A race can put a tensor's values back, but not what a call has added to a cache."""
        changing = [each for each in self.kinds if each.changes]
        kinds = " or ".join(dict.fromkeys(each.changes for each in changing))
        return self.without(changing, f"that would change their {kinds} with each repeat")

    def __len__(self) -> int:
        return len(self.kinds)

    @overload
    def __getitem__(self, index: int) -> RecordedCall: ...
    @overload
    def __getitem__(self, index: slice) -> "Calls": ...
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            others = [each for each in self.kinds if each not in self.kinds[index]]
            return self.without(others, "outside the slice")
        return self.kinds[index]

    def _layout(self) -> Layout:
        rows = [
            [
                each.name,
                f"{each.count:,}",
                format_value(each.seconds / each.count),
                f"{each.seconds / self.run_seconds:.1%}",
            ]
            for each in self.kinds
        ]
        total = sum(each.count for each in self.kinds) + self.other_count
        summary = (
            f"{count(total, 'call')} of {self.of} took {self.share:.1%} "
            f"of the run's {format_value(self.run_seconds)}"
        )
        table = Table.of([["arguments", "calls", "each", "of the run"], *rows])
        return Layout([], summary, [table], notes=list(self.notes))

    def __repr__(self) -> str:
        return to_text(self._layout()).lstrip("\n")

    def _repr_html_(self) -> str:
        return to_html(self._layout())
