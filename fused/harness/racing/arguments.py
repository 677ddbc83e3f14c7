"""The arguments of one case: copies of the user's, which take new values at the same addresses."""

import numbers
import random
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from fused.checking import arrays
from fused.checking.arrays import Array


@dataclass(frozen=True)
class Draw:
    """One set of values, which no contender ever holds."""

    values: list[Array]
    number: int = 0
    # We made it from the first, so it may break a rule that the user's inputs keep.
    is_derived: bool = False


class Arguments:
    def __init__(
        self,
        given: tuple[Any, ...],
        make: Callable[[], tuple[Any, ...]] | None,
        are_bound: bool = False,
    ) -> None:
        """`make` gives further inputs of the same kind.

        With `are_bound` the contenders hold `given` already, so new values are written to those.
        """
        self._make = make
        self._random = random.Random(0)
        self._count = 0
        originals = _distinct_arrays(given)
        copies = {id(each): each if are_bound else arrays.copy_of(each) for each in originals}
        self.in_use: tuple[Any, ...] = arrays.map_arrays(given, lambda each: copies[id(each)])
        self.passed = () if are_bound else self.in_use
        self._arrays = list(copies.values())
        self.labels = [self._label(each) for each in self._arrays]
        self.first = self.current = Draw([arrays.copy_of(each) for each in originals])
        # The ways to derive values that are still to be tried, the boldest first.
        self._ways = [_shift_and_scale, _scale] if any(map(_can_derive, originals)) else []

    def _label(self, array: Array) -> str:
        return next(
            f"argument {number}" + (f", tensor {i + 1}" if i else "")
            for number, argument in enumerate(self.in_use, 1)
            for i, each in enumerate(filter(arrays.is_array, arrays.leaves_of(argument)))
            if each is array
        )

    def new_draw(self) -> Draw | None:
        """Values that nobody has seen, or None if there is no way to make any."""
        if self._make and self._arrays and (made := self._made(self._make)):
            self._count += 1
            return Draw(made, self._count)
        self._make = None
        return self.derived_draw()

    def derived_draw(self) -> Draw | None:
        self._count += 1
        if not self._ways:
            return None
        # Only the first changes: the others are often weights, which a kernel may have packed.
        values = list(self.first.values)
        at = next(i for i, each in enumerate(values) if _can_derive(each))
        values[at] = arrays.copy_of(values[at])
        self._ways[0](_detached(values[at]), self._random)
        return Draw(values, self._count, is_derived=True)

    def derive_more_gently(self) -> None:
        del self._ways[:1]

    def _made(self, make: Callable[[], tuple[Any, ...]]) -> list[Array] | None:
        """None if it gives the same values again, or arguments that do not fit ours."""
        with suppress(Exception):  # It may be good for one call only.
            again = make()
            pairs = zip(arrays.leaves_of(self.in_use), arrays.leaves_of(again), strict=True)
            if all(_fits(*pair) for pair in pairs):
                values = [
                    old if arrays.is_same(old, new) else arrays.copy_of(new)
                    for old, new in zip(self.current.values, _distinct_arrays(again), strict=True)
                ]
                if any(a is not b for a, b in zip(values, self.current.values, strict=True)):
                    return values
        return None

    def nudged(self) -> Draw:
        """The present values, each moved by about a rounding error."""
        values = [_nudge(each, self._random.getrandbits(32)) for each in self.current.values]
        return Draw(values, self.current.number)

    def load(self, draw: Draw) -> None:
        for array, old, new in zip(self._arrays, self.current.values, draw.values, strict=True):
            if new is not old:
                arrays.write(array, new)
        self.current = draw

    def changed(self) -> dict[str, Array]:
        """Those that were written to, by their labels."""
        found = zip(self.labels, self._arrays, self.current.values, strict=True)
        return {label: array for label, array, was in found if not arrays.is_same(array, was)}

    def restore(self) -> None:
        for array, values in zip(self._arrays, self.current.values, strict=True):
            if arrays.layout_of(array) == arrays.layout_of(values):
                arrays.write(array, values)
            else:  # As after `t_()` or `resize_()`.
                array.data = arrays.copy_of(values)


def _distinct_arrays(arguments: tuple[Any, ...]) -> list[Array]:
    found = filter(arrays.is_array, arrays.leaves_of(arguments))
    return list({id(each): each for each in found}.values())


def _fits(old: Any, new: Any) -> bool:
    if arrays.is_array(old):
        return arrays.is_array(new) and arrays.layout_of(old) == arrays.layout_of(new)
    return old is new or (isinstance(old, numbers.Number | str | bytes) and old == new)


def _can_derive(array: Array) -> bool:
    """Integers are left alone, since an index or an offset that is wrong can end the process."""
    return arrays.is_floating(array) and array.itemsize > 1 and 0 not in arrays.strides_of(array)


def _detached(array: Array) -> Array:
    return array if isinstance(array, np.ndarray) else array.detach()


def _scale(array: Array, rng: random.Random) -> None:
    """It keeps signs, order, symmetry, and a range from 0 to 1."""
    array *= rng.uniform(0.3, 0.6)


def _shift_and_scale(array: Array, rng: random.Random) -> None:
    if axes := [axis for axis, size in enumerate(array.shape) if size > 1]:
        roll = np.roll if isinstance(array, np.ndarray) else sys.modules["torch"].roll
        # Rows may be equal, as at a batch's first token, and a norm would undo the scaling.
        for axis in sorted({axes[0], axes[-1]}):
            array[...] = roll(array, rng.randrange(1, array.shape[axis]), axis)
    _scale(array, rng)


def _nudge(array: Array, seed: int) -> Array:
    if not _can_derive(array):
        return array
    moved = arrays.copy_of(array)
    memory = arrays.memory_of(moved)
    signs = np.random.default_rng(seed).integers(-1, 2, memory.shape, np.int8)
    steps = 1 if array.itemsize < 4 else 4
    if isinstance(array, np.ndarray):
        memory += memory * signs * (steps * np.finfo(array.dtype).eps)
    else:
        torch = sys.modules["torch"]
        step = steps * torch.finfo(array.dtype).eps
        memory.addcmul_(memory, torch.from_numpy(signs).to(memory), value=step)
    return moved
