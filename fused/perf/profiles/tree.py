"""Both sides' calls as one tree, with each function's amount shared out among its stacks."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fused.perf.comparison.profile_model import Frame
from fused.perf.profiles.differences import Difference
from fused.perf.profiles.samples import Cost, Stack

_MOST_FRAMES, _DEEPEST, _NARROWEST = 300, 40, 0.003
# They stand between every module and its parent, and would treble the height.
_PLUMBING = tuple(f"torch.nn.modules.module.Module._{n}call_impl" for n in ("", "wrapped_"))
_UNTRACED = "(not traced)"


@dataclass
class _Branch:
    """Amounts are for base and head, and include the callees'."""

    amounts: list[float] = field(default_factory=lambda: [0.0, 0.0])
    own: float = 0  # the change in the function itself, if that stands out
    below: float = 0  # the same, with its callees'


class CallTree:
    def __init__(
        self,
        base: Sequence[Mapping[Stack, Cost]],
        head: Sequence[Mapping[Stack, Cost]],
        found: Sequence[Difference[str]],
    ) -> None:
        self._branches: dict[Stack, _Branch] = defaultdict(_Branch)
        self.totals: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])  # with callees
        for side, trees in enumerate((base, head)):
            shares = _shares(trees)
            for each in found:
                amount = (each.base, each.head)[side].amount
                marked = (amount if side else -amount) if each.stands_out else 0
                for stack, share in shares.get(each.key, {(_UNTRACED, each.key): 1}).items():
                    self._add(stack, side, amount * share, marked * share)

    def _add(self, stack: Stack, side: int, amount: float, change: float) -> None:
        for name in set(stack):
            self.totals[name][side] += amount
        shown = tuple(name for name in stack if name not in _PLUMBING)[:_DEEPEST]
        for depth in range(1, len(shown) + 1):
            self._branches[shown[:depth]].amounts[side] += amount
            self._branches[shown[:depth]].below += change
        if shown:
            self._branches[shown].own += change

    def frames(self) -> tuple[Frame, ...]:
        """The widest, each after its parent."""
        widths = {stack: sum(branch.amounts) for stack, branch in self._branches.items()}
        whole = sum(width for stack, width in widths.items() if len(stack) == 1)
        widest = sorted(widths, key=lambda stack: (-widths[stack], len(stack)))[:_MOST_FRAMES]
        places: dict[Stack, int] = {(): -1}
        frames: list[Frame] = []
        for stack in sorted(each for each in widest if widths[each] > _NARROWEST * whole):
            if stack[:-1] in places:
                places[stack], branch = len(frames), self._branches[stack]
                base, head, own, below = map(_short, (*branch.amounts, branch.own, branch.below))
                frames.append(Frame(stack[-1], places[stack[:-1]], base, head, own, below))
        return tuple(frames)


def _shares(trees: Sequence[Mapping[Stack, Cost]]) -> dict[str, dict[Stack, float]]:
    """For each function, the part of its own amount that it has in each stack."""
    amounts: dict[Stack, list[float]] = defaultdict(list)
    for tree in trees:
        for stack, cost in tree.items():
            amounts[stack].append(cost.amount)
    shares: dict[str, dict[Stack, float]] = defaultdict(dict)
    for stack, seen in amounts.items():
        shares[stack[-1]][stack] = max(statistics.median_low(seen), 1e-12)
    for own in shares.values():
        total = sum(own.values())
        own.update({stack: amount / total for stack, amount in own.items()})
    return dict(shares)


def _short(amount: float) -> float:
    return float(f"{amount:.4g}")
