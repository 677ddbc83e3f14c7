"""Why a case changed, as plain data. The fields are also its JSON format.

Amounts are for one call of the case: seconds or, where the row is about memory, bytes.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class FunctionChange:
    function: str
    base: float  # in the function itself, and in the native code that it calls
    head: float
    low: float | None = None  # bounds on head less base
    high: float | None = None
    base_calls: float = 0
    head_calls: float = 0
    base_total: float = 0  # with its callees
    head_total: float = 0
    place: str = ""  # file:line
    touched: bool = False  # whether its source differs between the sides
    was: str | None = None  # its name in the base, if it was moved or renamed
    origin: str | None = None  # the function at which a change in its count of calls begins
    origin_touched: bool = False


@dataclass(frozen=True)
class OpChange:
    """The calls of one torch op by one function. Its times are always seconds."""

    op: str
    caller: str
    base: float
    head: float
    low: float | None = None
    high: float | None = None
    base_calls: float = 0
    head_calls: float = 0
    base_bytes: int = 0  # allocated, whether or not they were soon freed
    head_bytes: int = 0
    place: str = ""
    base_shapes: tuple[str, ...] = ()  # of the inputs: those that differ, if any do
    head_shapes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Frame:
    """A function in one call stack, with its callees."""

    function: str
    parent: int  # an earlier frame's index, or -1
    base: float
    head: float
    own_change: float = 0  # counting only functions that stand out
    total_change: float = 0


@dataclass(frozen=True)
class Breakdown:
    """All of a profile but the functions that stand out, which are the row's `profile`."""

    change: float = 0  # of the whole case, as the profiler saw it
    replicates: int = 0
    ops: tuple[OpChange, ...] = ()  # those that stand out
    others: tuple[FunctionChange, ...] = ()
    other_ops: tuple[OpChange, ...] = ()
    frames: tuple[Frame, ...] = ()
    notes: tuple[str, ...] = ()
    failure: str = ""  # why there is no profile
    by: str = "function"  # or "module"
