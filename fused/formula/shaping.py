"""Torch's views, slices and joins, as expressions. Each function is named after its op."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from fused.formula.errors import RefusedError
from fused.formula.expressions import Expr, Shape, Size, are_equal, broadcast, literal, make
from fused.launch.errors import ArgumentError

# The last axis may be viewed as (n, k), and back, for k up to this, as rotary embeddings do.
_MOST_WAYS = 4
_LAST_ONLY = "only the last axis can be sliced or joined"
_Rule = TypeVar("_Rule", bound=Callable[..., Any])
SHAPING: dict[str, Callable[..., Any]] = {}


def _op(*names: str) -> Callable[[_Rule], _Rule]:
    def register(function: _Rule) -> _Rule:
        SHAPING.update(dict.fromkeys(names, function))
        return function

    return register


def axis_of(dim: int, rank: int) -> int:
    if not -max(rank, 1) <= dim < max(rank, 1):
        raise ArgumentError(f"dim {dim} is out of range for a tensor of {rank} axes")
    return dim % max(rank, 1)


def viewed(x: Expr, shape: Shape) -> Expr:
    """With axes of size 1 added or dropped."""
    source = x.args[0] if x.op == "view" else x
    return source if source.shape == shape else make("view", [source], shape=shape)


def expanded(x: Expr, shape: Shape) -> Expr:
    return x if x.shape == shape else make("expand", [x], shape=shape)


@_op("alias", "clone", "lift_fresh", "lift_fresh_copy")
def _same(x: Expr, **_: Any) -> Expr:
    return x


@_op("expand")
def _expand(x: Expr, sizes: Sequence[Size], **_: Any) -> Expr:
    own = (1,) * (len(sizes) - len(x.shape)) + x.shape
    wanted = tuple(old if new == -1 else new for old, new in zip(own, sizes, strict=True))
    return expanded(x, broadcast([own, wanted]))


@_op("unsqueeze")
def _unsqueeze(x: Expr, dim: int) -> Expr:
    axis = axis_of(dim, len(x.shape) + 1)
    return viewed(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@_op("squeeze")
def _squeeze(x: Expr, dim: int | Sequence[int] | None = None) -> Expr:
    dims = range(len(x.shape)) if dim is None else [dim] if isinstance(dim, int) else dim
    axes = {axis_of(each, len(x.shape)) for each in dims}
    return viewed(x, tuple(n for k, n in enumerate(x.shape) if n != 1 or k not in axes))


def _matched(sizes: Sequence[Size], wanted: Sequence[Size]) -> Shape | None:
    """`wanted`, with its -1 filled in, if it has the same sizes other than 1."""
    rest = [size for size in sizes if size != 1]
    is_one = len(rest) < sum(size != 1 for size in wanted)
    shape: list[Size] = []
    for size in wanted:
        if size == 1 or (size == -1 and is_one):
            shape.append(1)
        elif rest and (size == -1 or are_equal(size, rest[0])):
            shape.append(rest.pop(0))
        else:
            return None
    return None if rest else tuple(shape)


@_op("view", "_unsafe_view")
def _view(x: Expr, sizes: Sequence[Size]) -> Expr:
    if (shape := _matched(x.shape, sizes)) is not None:
        return viewed(x, shape)
    ways = sizes[-1] if sizes else 0
    if isinstance(ways, int) and 1 < ways <= _MOST_WAYS and int(x.shape[-1]) % ways == 0:
        unfolded = (*x.shape[:-1], int(x.shape[-1]) // ways, ways)
        if (shape := _matched(unfolded, sizes)) is not None and shape[-2:] == unfolded[-2:]:
            return make("unfolded", [viewed(x, (*shape[:-2], x.shape[-1]))], shape=shape)
    if (ways_in := _ways_of(x)) is not None:
        merged = (*x.shape[:-2], int(x.shape[-2]) * len(ways_in))
        if (shape := _matched(merged, sizes)) is not None:
            return viewed(make("interleave", ways_in, shape=merged), shape)
    raise RefusedError("only axes of size 1 can be added or dropped; reshape outside the function")


def _ways_of(x: Expr) -> list[Expr] | None:
    """x[..., k] for each k, if x was made by stacking or repeating along a short last axis."""
    ways = x.shape[-1] if len(x.shape) > 1 else 0
    if not isinstance(ways, int) or not 1 < ways <= _MOST_WAYS:
        return None
    if x.op == "unfolded":
        return [_select(x, -1, k) for k in range(ways)]
    parts = x.args * ways if x.op == "expand" else x.args if x.op == "concatenate" else ()
    if len(parts) != ways or any(part.shape[-1:] != (1,) for part in parts):
        return None
    return [expanded(viewed(part, part.shape[:-1]), x.shape[:-1]) for part in parts]


@_op("slice")
def _slice(x: Expr, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Expr:
    axis = axis_of(dim, len(x.shape))
    is_to_the_end = end is None or end is x.shape[axis] or int(end) >= 2**62
    if start in (None, 0) and is_to_the_end and step == 1:
        return x
    start, end = (None if bound is None else int(bound) for bound in (start, end))
    columns = range(int(x.shape[axis]))[start:end:step]
    if len(columns) == int(x.shape[axis]):
        return x
    if axis != len(x.shape) - 1:
        raise RefusedError(_LAST_ONLY)
    if x.op != "unfolded":
        window = (columns.start, len(columns), step if len(columns) > 1 else 1)
        return make("slice", [x], window, (*x.shape[:-1], len(columns)))
    if len(columns) != 1:
        raise RefusedError("of a last axis that was split off, only single columns can be taken")
    return _unsqueeze(_slice(x.args[0], -1, columns.start, None, int(x.shape[-1])), -1)


@_op("select")
def _select(x: Expr, dim: int, index: int) -> Expr:
    size = int(x.shape[axis_of(dim, len(x.shape))])
    if not -size <= index < size:
        raise ArgumentError(f"index {index} is out of range for an axis of size {size}")
    return _squeeze(_slice(x, dim, index % size, index % size + 1), dim)


@_op("unbind")
def _unbind(x: Expr, dim: int = 0) -> list[Expr]:
    return [_select(x, dim, k) for k in range(int(x.shape[axis_of(dim, len(x.shape))]))]


@_op("split")
def _split(x: Expr, size: Size, dim: int = 0) -> list[Expr]:
    starts = range(0, int(x.shape[axis_of(dim, len(x.shape))]), int(size))
    return [_slice(x, dim, start, start + int(size)) for start in starts]


@_op("split_with_sizes")
def _split_with_sizes(x: Expr, sizes: Sequence[Size], dim: int = 0) -> list[Expr]:
    widths, whole = list(map(int, sizes)), int(x.shape[axis_of(dim, len(x.shape))])
    if sum(widths) != whole or min(widths) < 0:
        raise ArgumentError(f"the sizes {widths} do not add up to {whole}")
    return [_slice(x, dim, sum(widths[:k]), sum(widths[: k + 1])) for k in range(len(widths))]


@_op("cat")
def _cat(parts: Sequence[Expr], dim: int = 0) -> Expr:
    first = parts[0]
    if len(parts) > 1 and axis_of(dim, len(first.shape)) != len(first.shape) - 1:
        raise RefusedError(_LAST_ONLY)
    for part in parts:
        has_rank = len(part.shape) == len(first.shape) > 0
        if not has_rank or not all(map(are_equal, part.shape[:-1], first.shape[:-1])):
            raise ArgumentError("tensors that are joined must have the same other axes")
    parts = [part for part in parts if part.shape[-1] != 0] or [first]
    if len(parts) == 1:
        return parts[0]
    width = sum(int(part.shape[-1]) for part in parts)
    return make("concatenate", parts, shape=(*first.shape[:-1], width))


@_op("stack")
def _stack(parts: Sequence[Expr], dim: int = 0) -> Expr:
    return _cat([_unsqueeze(part, dim) for part in parts], dim)


@_op("roll")
def _roll(x: Expr, shifts: Sequence[int], dims: Sequence[int] = ()) -> Expr:
    if len(dims) != 1:
        raise RefusedError(_LAST_ONLY)
    cut = -int(shifts[0]) % int(x.shape[axis_of(dims[0], len(x.shape))])
    return _cat([_slice(x, dims[0], cut), _slice(x, dims[0], 0, cut)], dims[0]) if cut else x


def padded(x: Expr, margins: Sequence[Size], fill: Expr) -> Expr:
    before, after, *others = map(int, margins)
    if any(others):
        raise RefusedError(_LAST_ONLY)
    kept = _slice(x, -1, max(-before, 0), int(x.shape[-1]) + min(after, 0))
    left, right = (expanded(literal(fill), (*x.shape[:-1], max(n, 0))) for n in (before, after))
    return _cat([left, kept, right], -1)
