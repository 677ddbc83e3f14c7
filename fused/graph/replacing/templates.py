"""The reference as graphs. Its arguments are not known until it has matched, so they are guessed.

A guess only finds candidates. Each is then held against a trace on the arguments that it has.
"""

import itertools
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from fused.errors import summary
from fused.graph.matching.driver import Stage, run_rules
from fused.graph.matching.tidy import tidy
from fused.graph.nodes.calls import name_of
from fused.graph.nodes.constants import constant, mark_constants
from fused.graph.nodes.effects import Effects
from fused.graph.nodes.values import is_tensor, value
from fused.graph.replacing.kernel import CheckedKernel
from fused.graph.replacing.readings import past_idle_ops
from fused.graph.replacing.verdict import results_in
from fused.graph.tracing.capture import quiet_if_failing
from fused.launch.layout import dense_strides

VECTORS = re.compile(r"(.*_)?(w|b|weight|bias|gamma|beta|gain|shift)\d*")
_NAMES = {
    "float": re.compile(r"(.*_)?(eps|epsilon|alpha|scale|scaling|slope|p|temperature|cap|limit)"),
    "int": re.compile(r"(.*_)?(dim|axis|groups|heads|n)"),
    "list": re.compile(r"(.*_)?(shape|size|dims|axes)"),
}
_CUBES = ((8, 8, 8), (8, 8, 8, 8), (8, 8))
_MOST_SHAPES, _MOST_TRIES, _MOST_TEMPLATES, _MOST_NODES = 4, 40, 6, 300


@dataclass(frozen=True)
class Blank:
    """A tensor without values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def like(cls, fake: torch.Tensor, concrete: Callable[[Any], Any]) -> "Blank":
        shape, strides = (tuple(map(concrete, each)) for each in (fake.shape, fake.stride()))
        return cls(shape, strides, fake.dtype, fake.device)

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


@dataclass(frozen=True)
class Template:
    module: GraphModule
    values: tuple[Any, ...]  # what it was traced on, with its own node for each tensor
    results: tuple[Node, ...]

    @property
    def root(self) -> Node:
        return max(self.results)


class UnfitError(Exception):
    """The reference could stand for no part of a graph, whatever its arguments."""


def _traced(kernel: CheckedKernel, values: Sequence[Any], stages: Sequence[Stage]) -> Template:
    """On `Blank`s and plain values, and then rewritten as the model's graph has been."""
    places = [i for i, each in enumerate(values) if isinstance(each, Blank)]
    reference = kernel.passing(kernel.reference, values)

    def filled(tensors: Sequence[Any]) -> tuple[Any, ...]:
        given = dict(zip(places, tensors, strict=True))
        return tuple(given.get(i, each) for i, each in enumerate(values))

    def flat(tensors: list[torch.Tensor]) -> Any:
        return list(results_in(reference(*filled(tensors))))

    with FakeTensorMode(allow_non_fake_inputs=True):
        fakes = [values[i].empty() for i in places]
    with quiet_if_failing(), warnings.catch_warnings(action="ignore"), torch.no_grad():
        tracer = make_fx(flat, tracing_mode="fake", pre_dispatch=True, _allow_non_fake_inputs=True)
        module = tracer(fakes)
        vars(module).update(module._buffers)  # Its literals, where `mark_constants` looks.
        tidy(module.graph)
        mark_constants(module)
        _require_fit(module)
        run_rules(module, stages)
    inputs = module.graph.find_nodes(op="placeholder")
    return Template(module, filled(inputs), tuple(_results(module)))


def _results(module: GraphModule) -> list[Any]:
    return list(results_in(module.graph.output_node().args[0]))


def _require_fit(module: GraphModule) -> None:
    graph, results = module.graph, _results(module)
    inputs = graph.find_nodes(op="placeholder")
    if len(graph.nodes) > _MOST_NODES:
        raise UnfitError(f"it has over {_MOST_NODES} ops")
    if any(map(Effects(graph).is_written, inputs)):
        raise UnfitError("it writes to an argument")
    if any(node.users and constant(node) is None for node in graph.find_nodes(op="get_attr")):
        raise UnfitError("it holds a tensor of its own, which should be one of its parameters")
    if not (all(map(is_tensor, results)) and _is_one_formula(results)):
        raise UnfitError("it must return a tensor, or two of which one is computed from the other")
    given = {value(node).untyped_storage() for node in inputs}
    if any(value(past_idle_ops(node)).untyped_storage() in given for node in results):
        raise UnfitError("it returns an argument, or a view of one")


def _is_one_formula(results: list[Node]) -> bool:
    if len(results) != 2:
        return len(results) == 1
    sources = list(max(results).all_input_nodes)
    for node in sources:
        sources += (each for each in node.all_input_nodes if each not in sources)
    return min(results) in sources


class Templates:
    """Those of one reference. Tracing is slow, so each is kept."""

    def __init__(self, kernel: CheckedKernel, tensors: Sequence[Blank]) -> None:
        """`tensors` are the model's, whose types the guesses take."""
        self._kernel = kernel
        self._traces: dict[str, Template | Exception] = {}
        self._guesses: list[tuple[Any, ...]] = []
        self.unfit = ""  # why there are no guesses
        floats = [each for each in tensors if each.dtype.is_floating_point] or tensors
        for dtype, device in dict.fromkeys((each.dtype, each.device) for each in floats):
            # The reference may be tied to one of the model's widths.
            shapes = Counter(x.shape for x in floats if x.dtype == dtype and len(x.shape) > 1)
            for shape in (*_CUBES, *dict(shapes.most_common(_MOST_SHAPES))):
                if self._guess(_guesses(kernel, shape, dtype, device)):
                    break
        self.unfit = "" if self._guesses else self.unfit

    def _guess(self, candidates: Iterator[tuple[Any, ...]]) -> bool:
        """Whether that has settled it."""
        found: list[tuple[Any, ...]] = []
        for values in itertools.islice(candidates, _MOST_TRIES):
            result = self.on(values, ())
            if isinstance(result, Template):
                found.append(values)
            elif isinstance(result, UnfitError) and not found:
                self.unfit = str(result)
                return True
            elif not self.unfit:
                self.unfit = f"it could not be traced on any arguments ({summary(result)})"
            if len(found) == _MOST_TEMPLATES:
                break
        self._guesses += found
        return bool(found)

    def guessed(self, done: Sequence[Stage]) -> list[Template]:
        found = (self.on(values, done) for values in self._guesses)
        return [each for each in found if isinstance(each, Template)]

    def on(self, values: Sequence[Any], done: Sequence[Stage]) -> Template | Exception:
        """For a graph that these stages have rewritten."""
        if done:
            before = self.on(values, done[:-1])
            ops = {op for rule in done[-1] for op in rule.pattern.ops}
            if isinstance(before, Exception) or ops.isdisjoint(
                map(name_of, before.module.graph.nodes)
            ):
                return before
        if (key := repr((values, len(done)))) not in self._traces:
            try:
                self._traces[key] = _traced(self._kernel, values, done)
            except Exception as error:
                self._traces[key] = error
        return self._traces[key]


def _guesses(
    kernel: CheckedKernel, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[Any, ...]]:
    """The likeliest first, and then those that depart from it in ever more parameters."""

    def blank(sizes: tuple[int, ...], kind: torch.dtype = dtype) -> Blank:
        return Blank(sizes, tuple(dense_strides(sizes)), kind, device)

    whole, vector, matrix = blank(shape), blank(shape[-1:]), blank(shape[-1:] * 2)
    tensors = [vector, whole, matrix, blank(shape, torch.bool), blank(shape[:-1], torch.int64)]
    parameters = list(kernel.signature.parameters.values())
    options = [_options(each, place, tensors, shape[-1]) for place, each in enumerate(parameters)]
    options[0] = [whole, *tensors[-1:]] if options[0][0] is vector else options[0]
    likeliest = tuple(each[0] for each in options)
    yield likeliest
    if likeliest.count(vector) > 1:
        yield from (tuple(t if v is vector else v for v in likeliest) for t in (whole, matrix))
    if likeliest.count(None) > 1:
        yield tuple(vector if each is None else each for each in likeliest)
    for count in range(1, len(options) + 1):
        for rank in range(1, max(map(len, options))):
            for places in itertools.combinations(range(len(options)), count):
                for ranks in itertools.product(range(1, rank + 1), repeat=count):
                    chosen = dict(zip(places, ranks, strict=True))
                    if rank in ranks and all(r < len(options[i]) for i, r in chosen.items()):
                        yield tuple(each[chosen.get(i, 0)] for i, each in enumerate(options))


def _options(parameter: Parameter, place: int, tensors: list[Blank], width: int) -> list[Any]:
    """The values to try for it, the likeliest first."""
    default = parameter.default
    if default is not parameter.empty and default is not None:
        return [default, not default] if isinstance(default, bool) else [default]
    number = 0.371 + place / 64  # Each is told from the others by its value.
    kinds: dict[str, list[Any]] = {"Tensor": tensors, "list": [[width]], "float": [number]}
    kinds |= {"int": [-1, 2], "bool": [False, True], "str": ["none"]}
    annotation = re.sub("Sequence|tuple|List|Size", "list", str(parameter.annotation))
    found = next((values for kind, values in kinds.items() if kind in annotation), None)
    if found is None:
        hinted = (kinds[kind] for kind, names in _NAMES.items() if names.fullmatch(parameter.name))
        found = next(hinted, []) if place else []
        usual = (tensors[0], number, *tensors[1:], *kinds["int"], *kinds["list"])
        found = [*found, *(each for each in usual if each not in found)]
    return [None, *found] if default is None else found
