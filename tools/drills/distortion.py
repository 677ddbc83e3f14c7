"""How far each profiler misstates where the time goes. Peers count if they are installed."""

import cProfile
import importlib
import importlib.util
import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fused.measure.timing.profilers.watcher import CallWatcher

_MATRIX = np.ones((64, 64))
_VALUES = [i * 7919 % 1009 for i in range(10_000)]
_ROUNDS, _CALLS = 15, 10
Times = Mapping[str, float]  # by the name of a function; a helper's name begins with its caller's


def loop() -> None:
    total = 0
    for i in range(20_000):
        total += i & 3


def calls() -> None:
    for i in range(10_000):
        calls_helper(i)


def calls_helper(i: int) -> int:
    return i & 3


def native() -> None:
    sorted(_VALUES)


def operator() -> None:
    for _ in range(50):
        _MATRIX @ _MATRIX


_PARTS = (loop, calls, native, operator)


def _whole() -> None:
    for _ in range(_CALLS):
        for part in _PARTS:
            part()


def _plain() -> Times:
    times: dict[str, float] = dict.fromkeys((part.__name__ for part in _PARTS), 0)
    for part in _PARTS * _CALLS:
        start = time.perf_counter()
        part()
        times[part.__name__] += time.perf_counter() - start
    return times


def _ours() -> Times:
    seen = CallWatcher(lambda: _whole).watch("times")["times"]
    return {name.rpartition(".")[2]: seconds for name, (seconds, _) in seen.items()}


def _cprofile() -> Times:
    profiler = cProfile.Profile(builtins=False)
    profiler.runcall(_whole)
    entries: list[Any] = profiler.getstats()
    return {entry.code.co_name: entry.inlinetime for entry in entries}


def _yappi() -> Times:
    yappi = importlib.import_module("yappi")
    yappi.clear_stats()
    yappi.set_clock_type("wall")
    with yappi.run():
        _whole()
    return {entry.name: entry.tsub for entry in yappi.get_func_stats()}


def _pyinstrument() -> Times:
    with importlib.import_module("pyinstrument").Profiler(interval=1e-4) as profiler:
        _whole()
    times: dict[str, float] = Counter()  # type: ignore[assignment]
    for stack, seconds in profiler.last_session.frame_records:
        names = [frame.partition("\0")[0] for frame in stack]
        times[next((part.__name__ for part in _PARTS if part.__name__ in names), "")] += seconds
    return times


def distortion() -> bool:
    tools: dict[str, Callable[[], Times]] = {"none": _plain, "fused": _ours, "cProfile": _cprofile}
    peers = {"yappi": _yappi, "pyinstrument": _pyinstrument}
    tools |= {name: tool for name, tool in peers.items() if importlib.util.find_spec(name)}
    rounds = [{name: _by_part(tool()) for name, tool in tools.items()} for _ in range(_ROUNDS)]
    print("time reported over time taken:", ", ".join(part.__name__ for part in _PARTS))
    worst = {}
    for name in list(tools)[1:]:
        ratios = [
            statistics.median(each[name][i] / each["none"][i] for each in rounds)
            for i in range(len(_PARTS))
        ]
        worst[name] = max(ratios) / min(ratios)
        print(f"{name}: {', '.join(f'{ratio:.2f}' for ratio in ratios)}")
    return min(worst, key=lambda name: worst[name]) == "fused"


def _by_part(times: Times) -> list[float]:
    return [sum(t for name, t in times.items() if name.startswith(p.__name__)) for p in _PARTS]
