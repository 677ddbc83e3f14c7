"""The values that every stage works on. Equal expressions are one object."""

from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from itertools import zip_longest
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from fused.formula.errors import RefusedError
from fused.launch.errors import ArgumentError

_Result = TypeVar("_Result")


class Free:
    """A size that a capture leaves open. Without its symbol, nothing may depend on its value."""

    def __init__(self, size: Any, is_symbol: bool) -> None:
        self.size, self._is_symbol = size, is_symbol

    def __int__(self) -> int:
        if not self._is_symbol:
            raise RefusedError("it needs a size that varies between calls")
        return int(self.size)


Size = int | Free
Shape = tuple[Size, ...]


def size_of(size: Size) -> Any:
    return size.size if isinstance(size, Free) else size


def are_equal(first: Size, second: Size) -> bool:
    """If they are two symbols, asking ties a capture to the answer."""
    return first is second or bool(size_of(first) == size_of(second))


def broadcast(shapes: Sequence[Shape]) -> Shape:
    result: list[Size] = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        first, *others = [size for size in sizes if size != 1] or [1]
        if not all(are_equal(first, other) for other in others):
            listed = " and ".join(str(tuple(map(size_of, shape))) for shape in shapes)
            raise ArgumentError(f"the shapes {listed} do not broadcast together")
        result.append(first)
    return tuple(reversed(result))


def _operator(op: str, reflected: bool = False) -> Callable[["Expr", "Expr | float"], "Expr"]:
    return lambda self, other: apply(op, other, self) if reflected else apply(op, self, other)


class Expr:
    """`==` is identity. The other operators build expressions, in which a float is a literal."""

    __slots__ = ("__weakref__", "args", "attr", "op", "shape")
    op: str
    args: tuple["Expr", ...]
    attr: Any
    shape: Shape

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", reflected=True)
    __le__, __ge__ = _operator("le"), _operator("le", reflected=True)
    __and__, __or__ = _operator("and"), _operator("or")

    def __neg__(self) -> "Expr":
        return apply("neg", self)


_known: WeakValueDictionary[Hashable, Expr] = WeakValueDictionary()


def make(op: str, args: Iterable[Expr] = (), attr: Any = None, shape: Shape = ()) -> Expr:
    args = tuple(args)
    # By its repr, -0.0 is not 0.0, and NaN is itself.
    key = (op, tuple(map(id, args)), repr(attr) if type(attr) is float else attr, shape)
    if (expr := _known.get(key)) is None:
        expr = _known[key] = Expr()
        expr.op, expr.args, expr.attr, expr.shape = op, args, attr, shape
    return expr


def literal(value: Expr | float) -> Expr:
    """A constant that is written into the source."""
    return value if isinstance(value, Expr) else make("literal", attr=float(value))


def apply(op: str, *operands: Expr | float) -> Expr:
    """An elementwise primitive."""
    args = list(map(literal, operands))
    shape = args[0].shape
    if any(arg.shape != shape for arg in args):
        shape = broadcast([arg.shape for arg in args])
    return make(op, args, shape=shape)


def where(condition: Expr, chosen: Expr | float, otherwise: Expr | float) -> Expr:
    return apply("where", condition, chosen, otherwise)


def in_order(roots: Iterable[Expr], stop: Callable[[Expr], bool] = lambda _: False) -> list[Expr]:
    """All that the roots need, each after its operands. The operands of a `stop` are left out."""
    ordered: dict[Expr, None] = {}
    pending = [(root, False) for root in roots][::-1]
    while pending:
        expr, is_ready = pending.pop()
        if is_ready or (expr not in ordered and stop(expr)):
            ordered[expr] = None
        elif expr not in ordered:
            pending += [(expr, True), *((arg, False) for arg in reversed(expr.args))]
    return list(ordered)


def memoised(
    function: Callable[..., Generator[tuple[Any, ...], _Result, _Result]],
) -> Callable[..., _Result]:
    """For a function that yields the arguments of its recursive calls, to any depth."""
    results: dict[tuple[Any, ...], _Result] = {}

    def call(*arguments: Any) -> _Result:
        stack, answer = [], results.get(arguments)
        if answer is None:
            stack.append((arguments, function(*arguments)))
        while stack:
            key, running = stack[-1]
            try:
                wanted = running.send(answer)  # type: ignore[arg-type]
            except StopIteration as finished:
                answer = results[key] = finished.value
                stack.pop()
            else:
                if (answer := results.get(wanted)) is None:
                    stack.append((wanted, function(*wanted)))
        return results[arguments]

    return call
