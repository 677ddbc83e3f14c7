"""Broadcasting that ties no trace to its sizes."""

from collections.abc import Sequence
from itertools import zip_longest


def result_shape(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...] | None:
    """The broadcast of two shapes, or None if they have none."""
    shape = []
    for a, b in zip_longest(reversed(first), reversed(second), fillvalue=1):
        if _is_known(a == b) or _is_known(b == 1):
            shape.append(a)
        elif _is_known(a == 1):
            shape.append(b)
        elif a != 1 and b != 1 and a != b:
            return None
        else:
            shape.append(b if a == 1 else a)
    return tuple(reversed(shape))


def _is_known(condition: bool) -> bool:
    """True whatever the sizes. Asking a symbolic condition would tie a trace to its answer."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def axes_within(shape: Sequence[int], result: Sequence[int]) -> tuple[int | None, ...]:
    """The result's axis that each of an operand's is, or None where the operand is stretched."""
    sizes = enumerate(shape, len(result) - len(shape))
    return tuple(
        None if not _is_known(size == result[axis]) and _is_known(size == 1) else axis
        for axis, size in sizes
    )
