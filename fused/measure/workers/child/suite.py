"""Finds a suite's cases with asv_runner, one module at a time, and names them."""

from __future__ import annotations

import importlib
import itertools
import pkgutil
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asv_runner import discovery

# What differs between two processes in the repr of one value: an address, or a module's path.
_ACCIDENTAL = re.compile(r" at 0x[0-9a-fA-F]+| from '[^']*'(?=>)")
_LONGEST_LABEL = 80


@dataclass(frozen=True)
class AsvCase:
    """One benchmark with one choice of parameters."""

    name: str
    module: str
    benchmark: Any
    index: int  # into the product of the parameters, which is asv's order
    params: dict[str, str]

    def describe(self) -> dict[str, Any]:
        benchmark = self.benchmark
        return {
            "name": self.name,
            "module": self.module,
            "benchmark": benchmark.name,
            "index": self.index,
            "params": self.params,
            "type": str(benchmark.type),
            "unit": str(benchmark.unit),
            "timeout": benchmark.timeout and float(benchmark.timeout),
            "cache_key": benchmark.setup_cache_key,
            "cache_timeout": benchmark.setup_cache_timeout and float(benchmark.setup_cache_timeout),
            "higher_is_better": attribute(benchmark, "higher_is_better", None),
        }


def attribute(benchmark: Any, name: str, default: Any) -> Any:
    """Look where asv does: on the function, then its class, then its module."""
    values = (getattr(source, name, None) for source in benchmark._attr_sources)
    return next((value for value in values if value is not None), default)


def metadata(benchmark: Any) -> dict[str, Any]:
    """The benchmark's entry in asv's `benchmarks.json`."""
    return {
        key: value
        for key, value in vars(benchmark).items()
        if isinstance(value, str | int | float | list | dict) and not key.startswith("_")
    }


def module_names(folder: Path, package: str) -> Iterator[str]:
    """Every module that asv would import, found without importing any."""
    yield package
    for module in pkgutil.iter_modules([str(folder)]):
        if module.ispkg:
            yield from module_names(folder / module.name, f"{package}.{module.name}")
        else:
            yield f"{package}.{module.name}"


def cases_in(module_name: str) -> Iterator[AsvCase]:
    module = importlib.import_module(module_name)
    # asv_runner would walk the whole suite, and stop at the first module that fails to import.
    walk, discovery.disc_modules = discovery.disc_modules, lambda *_, **__: [module]
    try:
        benchmarks = list(discovery.disc_benchmarks(module_name))
    finally:
        discovery.disc_modules = walk
    for benchmark in benchmarks:
        axes = [_labels(values) for values in benchmark._params]
        for index, labels in enumerate(itertools.product(*axes)):
            name = f"{benchmark.name}({', '.join(labels)})" if labels else benchmark.name
            params = dict(zip(benchmark.param_names, labels, strict=True))
            yield AsvCase(name, module_name, benchmark, index, params)


def _labels(values: list[object]) -> list[str]:
    """Cases are matched by these, never by position, which can change with the revision."""
    seen: Counter[str] = Counter()
    labels = []
    for value in values:
        label = " ".join(_ACCIDENTAL.sub("", _spell(value)).split()) or "''"
        if len(label) > _LONGEST_LABEL:
            label = f"{label[: _LONGEST_LABEL // 2]}…{label[-_LONGEST_LABEL // 2 :]}"
        seen[label] += 1
        labels.append(label if seen[label] == 1 else f"{label} #{seen[label]}")
    return labels


def _spell(value: object, nested: bool = False) -> str:
    """Like `repr`, but in an order that no hash seed affects."""
    if isinstance(value, str) and not nested:
        return value
    if isinstance(value, set | frozenset) and value:
        return "{" + ", ".join(sorted(_spell(item, True) for item in value)) + "}"
    if type(value) is dict:
        items = (f"{_spell(key, True)}: {_spell(item, True)}" for key, item in value.items())
        return "{" + ", ".join(sorted(items)) + "}"
    if type(value) is list:
        return "[" + ", ".join(_spell(item, True) for item in value) + "]"
    if type(value) is tuple:
        inner = ", ".join(_spell(item, True) for item in value)
        return f"({inner},)" if len(value) == 1 else f"({inner})"
    return repr(value)
