"""Numbers as people read them. Stored values are always in base units."""

import math
import re

_SCALES = {
    "seconds": ((1.0, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")),
    "bytes": ((2.0**40, "TiB"), (2.0**30, "GiB"), (2.0**20, "MiB"), (2.0**10, "KiB"), (1.0, "B")),
}
# "unit" is what asv calls the unit of a benchmark that names none.
_UNNAMED = ("", "unit", "count")
_RATE = re.compile(
    r"(/ ?|per[ _])([mµun]?s|sec|seconds?|min|minute|h|hour)$"
    r"|^([kmgtp]?(flops|hz)|[kmgt]i?bps|fps|[qrt]ps|iops)$|throughput|bandwidth|speed.?up|accuracy",
    re.IGNORECASE,
)
MISSING = "–"
_LARGE_LOSS = 0.5


def parse_fraction(value: object, limit: float = 1) -> float:
    """`2%` and `0.02` are the same. A bare `2` is refused, since it could mean either."""
    text = str(value).strip()
    is_percent = text.endswith("%")
    try:
        fraction = float(text.removesuffix("%")) / (100 if is_percent else 1)
    except ValueError:
        fraction = 0
    if not 0 < fraction < (limit if is_percent else 1):
        raise ValueError(f"{text!r} is not between 0% and 100%; write 2% or 0.02")
    return fraction


def parse_seconds(value: object) -> float:
    """From `90`, `90s`, `5m` or `1h`."""
    text = str(value).strip()
    scale = {"s": 1, "m": 60, "h": 3600}.get(text[-1:])
    try:
        seconds = float(text[:-1]) * scale if scale else float(text)
    except ValueError:
        seconds = 0
    if not 0 < seconds < math.inf:
        raise ValueError(f"{text!r} is not a length of time; write 90, 90s, 5m or 1h")
    return seconds


def scale_for(value: float, unit: str) -> tuple[float, str]:
    """The divisor and the symbol that suit a value, e.g. `(1e-3, "ms")`."""
    if unit not in _SCALES:
        return 1.0, "" if unit in _UNNAMED else unit
    if value == 0:
        return 1.0, "s" if unit == "seconds" else "B"
    scales = _SCALES[unit]
    # 999.7 µs would round to four digits, so it is shown as 1.00 ms.
    return next((scale for scale in scales if abs(value) >= 0.9995 * scale[0]), scales[-1])


def format_value(value: float | None, unit: str = "seconds") -> str:
    """Three significant digits and a unit: `412 µs`, `1.50 MiB`, `9 allocations`."""
    if value is None or not math.isfinite(value):
        return MISSING
    divisor, symbol = scale_for(value, unit)
    if symbol == "allocations" and abs(value) == 1:
        symbol = "allocation"
    whole = divisor == 1 and unit != "seconds" and value == int(value) and abs(value) < 1e15
    return f"{f'{int(value):,}' if whole else format_number(value / divisor)} {symbol}".rstrip()


def format_number(value: float) -> str:
    """Three significant digits, without an exponent in the everyday range."""
    if value == 0 or not 1e-3 <= abs(value) < 1e9:
        return f"{value:.3g}"
    decimals = 2 - math.floor(math.log10(abs(float(f"{value:.3g}"))))
    return f"{value:,.{max(decimals, 0)}f}"


def format_difference(difference: float, unit: str) -> str:
    """A value with its sign: `+3 KiB`."""
    return ("+" if difference > 0 else "") + format_value(difference, unit)


def format_change(ratio: float) -> str:
    """A ratio as a signed percentage: 1.209 is `+20.9%`."""
    percent = 100 * (ratio - 1)
    if abs(percent) >= 1e6:
        return f"{percent:+.2g}%"
    return f"{percent:+z,.{1 if abs(percent) < 99.95 else 0}f}%"


def format_speedup(ratio: float) -> str:
    return f"{format_factor(ratio)}×"


def format_gain(speedup: float, loss: str = "slower") -> str:
    """`1.40×` and `0.85×`, but `103× slower`, which is easier to read than its inverse."""
    if speedup < _LARGE_LOSS:
        return f"{format_speedup(1 / speedup)} {loss}"
    return format_speedup(speedup)


def format_bounds(speedup: float, low: float, high: float) -> str:
    """The interval that goes with `format_gain`."""
    ends = (1 / high, 1 / low) if speedup < _LARGE_LOSS else (low, high)
    return "–".join(map(format_factor, ends))


def format_factor(ratio: float) -> str:
    return f"{ratio:.2f}" if 0.1 <= ratio < 1 else format_number(ratio)


def higher_is_better(unit: str) -> bool:
    """Whether a unit names a rate or a score. `bytes/op` and `seconds per item` do not."""
    return bool(_RATE.search(unit))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
