"""Races callables in this process, for notebooks."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from functools import partial
from typing import Any

from fused.errors import UsageError
from fused.machine import Machine, describe_machine
from fused.measure.timing.timer import Call, Stopwatch, time_in_turns, wall_clock
from fused.perf.comparison.comparison import Comparison
from fused.perf.comparison.model import (
    DEFAULT_CONFIDENCE,
    DEFAULT_MIN_EFFECT,
    Kind,
    Row,
    Side,
    Verdict,
)
from fused.perf.comparison.paired import stretches
from fused.perf.comparison.rows import paired_row

Contender = Callable[..., object]


def race(
    *contenders: Contender | Mapping[str, Contender],
    sizes: Iterable[Any] | None = None,
    inputs: Callable[..., object] | None = None,
    seconds: float = 1.0,
    min_effect: float = DEFAULT_MIN_EFFECT,
    synchronize: Call | None = None,
) -> Comparison:
    """Time callables in turns: the first is the base, the second the challenger, the rest peers.

        race(lambda: sorted(x), lambda: np.sort(x))
        race({"eager": f, "fused": g}, sizes=[128, 4096], inputs=lambda n: torch.randn(n, 768))

    `inputs` is called once for each size, untimed, and what it returns is passed to every
    contender, a tuple as several arguments. Without it, they get the size itself. `seconds` is for
    each size. `synchronize` waits for a device, and is found for you if torch is using CUDA.
    """
    named = _name(contenders)
    points = [()] if sizes is None else [(size,) for size in sizes]
    if not points:
        raise UsageError("race: sizes is empty")
    if not 0 <= seconds < float("inf") or not 0 < min_effect < 1:
        raise UsageError(
            "race: seconds must be a length of time, and min_effect a fraction such as 0.02; "
            f"got {seconds} and {min_effect}"
        )
    base, head, *_ = named
    alpha = (1 - DEFAULT_CONFIDENCE) / len(points)
    rows: list[Row] = []
    for point in points:
        name = f"size={point[0]}" if point else f"{base} vs {head}"
        params = {"size": str(point[0])} if point else {}
        try:
            made = inputs(*point) if inputs else point
            arguments = made if type(made) is tuple else (made,)
            calls = {key: partial(f, *arguments) if arguments else f for key, f in named.items()}
            times = time_in_turns(calls, seconds=seconds, stopwatch=_stopwatch(calls, synchronize))
        except Exception as error:
            # A size that runs out of memory should not cost the sizes before it.
            if not rows:
                raise
            note, trace = f"{type(error).__name__}: {error}", traceback.format_exc()
            rows.append(Row(name, Verdict.FAILED, params=params, note=note, traceback=trace))
            continue
        replicates = {key: stretches(rounds) for key, rounds in times.items()}
        row = paired_row(
            name,
            replicates,
            base=base,
            head=head,
            params=params,
            alpha=alpha,
            min_effect=min_effect,
        )
        rows.append(row)
    return Comparison(
        Kind.IMPLEMENTATIONS,
        Side(base),
        Side(head),
        tuple(rows),
        _machine(),
        min_effect,
        date=datetime.now(UTC).isoformat(timespec="seconds"),
    )


def _name(contenders: Iterable[Contender | Mapping[str, Contender]]) -> dict[str, Contender]:
    named: dict[str, Contender] = {}
    for entry in contenders:
        given = entry if isinstance(entry, Mapping) else {_own_name(entry): entry}
        for name, call in given.items():
            _check(name, call)
            unique = name != "lambda" and name not in named
            named[str(name) if unique else f"{name} #{len(named) + 1}"] = call
    if len(named) < 2:
        raise UsageError(f"race needs at least two callables, but got {len(named)}")
    return named


def _check(name: str, call: object) -> None:
    if not callable(call):
        raise UsageError(
            f"race takes callables, but got a {type(call).__name__}; "
            "write `lambda: f(x)` where you have `f(x)`"
        )
    if inspect.iscoroutinefunction(call) or inspect.isgeneratorfunction(call):
        raise UsageError(f"race: calling {name} would not run its body; wrap it in one that does")


def _own_name(call: object) -> str:
    function = call.func if isinstance(call, partial) else call
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def _stopwatch(calls: Mapping[str, Call], synchronize: Call | None) -> Stopwatch:
    # torch is used only if the caller has imported it.
    torch = sys.modules.get("torch")
    if synchronize is None and torch and torch.cuda.is_available():
        for call in calls.values():
            call()  # A first call may be what starts CUDA.
        if torch.cuda.is_initialized():
            synchronize = torch.cuda.synchronize
    return wall_clock(synchronize)


def _machine() -> Machine:
    if (torch := sys.modules.get("torch")) is None:
        return describe_machine()
    return describe_machine(
        threads=torch.get_num_threads(),
        device=torch.cuda.get_device_name() if torch.cuda.is_initialized() else None,
        versions={"torch": str(torch.__version__)},
    )
