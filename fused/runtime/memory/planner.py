"""From lifetimes to offsets in one arena."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from fused.runtime.base.schedule import Buffer, Home, Launch, Step, View, used_by
from fused.runtime.base.sizes import largest, value_of

ALIGNMENT = 64


@dataclass(frozen=True)
class Block:
    """A range of the arena, in use from step `first` to step `last`, both included.

    Attributes:
        name: The op that first writes it.
        size, offset: Its length and its start in the arena, in bytes.
        first, last: The steps at which its use begins and ends.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()).eval()
        >>> x = torch.randn(8, 64)
        >>> fast = fused.optimize(model, (x,))
        >>> sizes = [block.size for block in fast.memory_plan(x).blocks]
    """

    name: str
    size: int
    first: int
    last: int
    offset: int = 0


@dataclass(frozen=True, repr=False)
class MemoryPlan:
    """Where a call's intermediates lie. All sizes are in bytes.

    Attributes:
        blocks: Each intermediate result's place in the arena.
        without_reuse: What they would take if none shared its place.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()).eval()
        >>> x = torch.randn(8, 64)
        >>> fast = fused.optimize(model, (x,))
        >>> size = fast.memory_plan(x).size
    """

    blocks: tuple[Block, ...]
    without_reuse: int

    @property
    def size(self) -> int:
        return _extent(self.blocks)

    @property
    def lower_bound(self) -> int:
        """The most that is alive at one step, which no placement can go below."""
        changes = Counter[int]()
        for block in self.blocks:
            changes[block.first] += block.size
            changes[block.last + 1] -= block.size
        bound: int = largest(accumulate(changes[step] for step in sorted(changes)))
        return bound

    def __repr__(self) -> str:
        return (
            f"MemoryPlan(size={self.size}, lower_bound={self.lower_bound}, "
            f"without_reuse={self.without_reuse}, {len(self.blocks)} blocks)"
        )


def plan_memory(steps: Sequence[Step]) -> tuple[MemoryPlan, dict[Buffer, int]]:
    """The plan, and the offset of each buffer that lives in the arena."""
    lifetimes = _lifetimes(steps)
    blocks: list[Block] = []
    index_of: dict[Buffer, int] = {}
    replaced: set[Buffer] = set()
    for buffer, own in lifetimes.items():
        candidates = _overwritable(steps[own.first], own.first, buffer, lifetimes)
        if spent := next((other for other in candidates if other not in replaced), None):
            replaced.add(spent)
            index = index_of[buffer] = index_of[spent]
            blocks[index] = replace(blocks[index], last=own.last)
        else:
            index_of[buffer] = len(blocks)
            blocks.append(own)
    plan = MemoryPlan(_stacked(blocks), sum(block.size for block in lifetimes.values()))
    return plan, {buffer: plan.blocks[index].offset for buffer, index in index_of.items()}


def _stacked(blocks: Sequence[Block]) -> tuple[Block, ...]:
    """Placed at this call's sizes. Each then rests on those below it, whatever their sizes."""
    placed = place([replace(block, size=value_of(block.size)) for block in blocks])
    neighbours = _neighbours(blocks)
    stacked: dict[int, Block] = {}
    for index in sorted(range(len(blocks)), key=lambda index: placed[index].offset):
        below = (stacked[other] for other in neighbours[index] if other in stacked)
        stacked[index] = replace(blocks[index], offset=_extent(below))
    return tuple(stacked[index] for index in range(len(blocks)))


def _lifetimes(steps: Sequence[Step]) -> dict[Buffer, Block]:
    """In order of first use. Steps name buffers through their views, so aliases count."""
    uses: dict[Buffer, list[int]] = {}
    for number, step in enumerate(steps):
        for buffer in used_by(step.operands):
            if isinstance(buffer, Buffer) and buffer.home is Home.ARENA:
                uses.setdefault(buffer, []).append(number)
    return {
        buffer: Block(buffer.name, -(-buffer.layout.span // ALIGNMENT) * ALIGNMENT, at[0], at[-1])
        for buffer, at in uses.items()
    }


def _overwritable(
    step: Step, number: int, result: Buffer, lifetimes: Mapping[Buffer, Block]
) -> list[Buffer]:
    """The inputs that end at this step, and that its kernel can replace by `result` in place."""
    if not isinstance(step, Launch):
        return []
    verdicts: dict[Buffer, bool] = {}
    for pointer, view in zip(step.plan.pointers, step.operands, strict=True):
        if not isinstance(view, View) or view.buffer not in lifetimes:
            continue
        if view.buffer is result:
            if view.layout != result.layout:
                return []  # The step writes only a part.
        elif lifetimes[view.buffer].first < number == lifetimes[view.buffer].last:
            # Sizes last: comparing two that only happen to differ would tie the recording to that.
            verdicts[view.buffer] = (
                verdicts.get(view.buffer, True)
                and pointer.may_be_output
                and view.offset == 0
                and view.buffer.layout.span == result.layout.span
            )
    return [buffer for buffer, suits in verdicts.items() if suits]


_ORDERS: tuple[Callable[[Block], tuple[int, ...]], ...] = (
    lambda block: (-block.size, block.first),
    lambda block: (block.first - block.last, -block.size),
    lambda block: (block.size * (block.first - block.last - 1),),
    lambda block: (block.first, -block.size),
)
_RETRIES = 8


def place(blocks: Sequence[Block]) -> tuple[Block, ...]:
    """The blocks with offsets. The problem is NP-hard, so this tries a few greedy orders."""
    bound = MemoryPlan(tuple(blocks), 0).lower_bound
    best: tuple[Block, ...] | None = None
    for placed in _attempts(blocks, bound):
        if best is None or _extent(placed) < _extent(best):
            best = placed
        if _extent(best) == bound:
            break
    assert best is not None
    return best


def _attempts(blocks: Sequence[Block], bound: int) -> Iterator[tuple[Block, ...]]:
    neighbours = _neighbours(blocks)
    orders = [sorted(range(len(blocks)), key=lambda i: key(blocks[i])) for key in _ORDERS]
    for _ in range(_RETRIES):
        for order in orders:
            placed = _first_fit(blocks, neighbours, order)
            yield placed
            # Those that stuck out choose first next time.
            order.sort(key=lambda i: placed[i].offset + placed[i].size <= bound)


def _neighbours(blocks: Sequence[Block]) -> list[list[int]]:
    """For each block, those that are alive at some step with it."""
    neighbours: list[list[int]] = [[] for _ in blocks]
    alive: list[int] = []
    for index in sorted(range(len(blocks)), key=lambda index: blocks[index].first):
        alive = [other for other in alive if blocks[other].last >= blocks[index].first]
        for other in alive:
            neighbours[other].append(index)
        neighbours[index] += alive
        alive.append(index)
    return neighbours


def _first_fit(
    blocks: Sequence[Block], neighbours: Sequence[Sequence[int]], order: Sequence[int]
) -> tuple[Block, ...]:
    placed: dict[int, Block] = {}
    for index in order:
        block, offset = blocks[index], 0
        taken = (placed[other] for other in neighbours[index] if other in placed)
        for other in sorted(taken, key=lambda other: other.offset):
            if offset + block.size > other.offset:
                offset = max(offset, other.offset + other.size)
        placed[index] = Block(block.name, block.size, block.first, block.last, offset)
    return tuple(placed[index] for index in range(len(blocks)))


def _extent(blocks: Iterable[Block]) -> int:
    top: int = largest(block.offset + block.size for block in blocks)
    return top
