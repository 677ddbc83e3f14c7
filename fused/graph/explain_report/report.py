"""`explain`: what `fuse` does to a model, as an object that prints itself."""

import dataclasses
import difflib
import itertools
import json
import re
import textwrap
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from torch.fx import GraphModule, Node

from fused.errors import UsageError
from fused.graph.explain_report.picture import Picture, draw
from fused.graph.explain_report.sketch import Sketch, Step, sketch
from fused.graph.following.fused_module import capture_and_follow
from fused.graph.matching.driver import Fusion, NearMiss
from fused.graph.passes import rewrite
from fused.graph.replacing.replacements import Replace, Replacements
from fused.graph.tracing.capture import Arguments, Keywords, Model
from fused.graph.tracing.guards import CaptureWarning
from fused.text.tables.html import table_html
from fused.text.tables.layout import Table
from fused.text.tables.terminal import table_lines

_FORMAT = {"format": "fused-explain", "version": 1}
_WHOLE_MODEL = "(model)"
# The first index in a path, as in encoder.layer.3.output.
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


def explain(
    model: Model, args: Arguments = (), kwargs: Keywords = None, *, replace: Replace = None
) -> "Report":
    """Fuse `model` as `fuse` does, and tell what was fused, what was declined and why.

    Args:
        model: A module, a function or an `ExportedProgram`.
        args, kwargs: Example inputs. Other batch sizes and lengths work too.
        replace: `{reference: kernel}`, to call your kernel wherever the model computes the function
            `reference`. See `fused.graph.replacing`.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()).eval()
        >>> x = torch.randn(8, 64)
        >>> report = fused.graph.explain(model, (x,))
    """
    rewrite_all = partial(rewrite, replacements=Replacements(replace))
    module, _ = capture_and_follow(model, args, kwargs, rewrite_all)
    before = sketch(module)
    with warnings.catch_warnings(action="ignore", category=CaptureWarning):  # The report says it.
        outcome = rewrite_all(module)
    found = tuple(outcome.fusions), tuple(outcome.near_misses)
    return Report(*found, before, sketch(module), module, outcome.members)


@dataclass(frozen=True, repr=False)
class Report:
    """What `explain` found. It displays as a table.

    Attributes:
        fused: Each place at which a rule applied.
        declined: Each place that nearly matched, with the reason.
        before, after: Each has `nodes`, and `intermediate_bytes`, which is the sum of all ops'
            results and not the peak.
        module: The fused model.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()).eval()
        >>> x = torch.randn(8, 64)
        >>> picture = fused.graph.explain(model, (x,)).picture()
    """

    fused: tuple[Fusion, ...]
    declined: tuple[NearMiss, ...]
    before: Sketch
    after: Sketch
    module: GraphModule
    _members: Mapping[Node, int] = field(default_factory=dict)

    def picture(self, block: str | None = None) -> Picture:
        """Draw one module, by default the first repeated block in which something was fused."""
        block = self._first_block() if block is None else block
        everything = (*self.before.steps, *self.after.steps)
        # A fusion that crosses the block's edge is drawn whole.
        fusions = {self._members.get(s.node) for s in everything if _within(s, block)} - {None}
        before, after = (
            [s for s in side.steps if _within(s, block) or self._members.get(s.node) in fusions]
            for side in (self.before, self.after)
        )
        if block and not before:
            paths = {step.path for step in self.before.steps}
            closest = difflib.get_close_matches(block, paths, n=3, cutoff=0)
            raise UsageError(f"no op runs in a module {block!r}; the closest are {closest}")
        return draw(block or _WHOLE_MODEL, before, after, self._members)

    def to_json(self) -> str:
        sizes = {
            name: {"nodes": side.nodes, "intermediate_bytes": side.intermediate_bytes}
            for name, side in (("before", self.before), ("after", self.after))
        }
        fused = [dataclasses.asdict(fusion) for fusion in self.fused]
        declined = [dataclasses.asdict(miss) for miss in self.declined]
        return json.dumps({**_FORMAT, **sizes, "fused": fused, "declined": declined}, indent=2)

    def to_text(self, width: int = 80) -> str:
        lines = (
            table_lines(self._counts())
            if self.fused or self.declined
            else ["No fusion rule applies."]
        )
        for title, entries in (("Fused", self._fused()), ("Declined", self._declined())):
            lines += ["", title] if entries else []
            for rule, paths, detail in entries:
                lines += _wrap(f"{rule}: {detail}", width, 2)
                lines += (f"      {path}" for path in paths)
        return "\n".join([*lines, "", *table_lines(self._sizes())])

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        tables = [self._sizes()]
        if self.fused or self.declined:
            tables.append(self._counts())
        for header, entries in (
            (["fused", "module", "as"], self._fused()),
            (["declined", "module", "why"], self._declined()),
        ):
            if entries:
                rows = ([rule, "\n".join(paths), detail] for rule, paths, detail in entries)
                tables.append(Table.of([header, *rows], (0, 1, 2)))
        return "<div>" + "".join(map(table_html, tables)) + "</div>"

    def _first_block(self) -> str:
        indices = (_INDEX.search(fusion.path) for fusion in self.fused)
        block = next((index.string[: index.end()] for index in indices if index), "")
        # In a Sequential the numbered module is the op itself, with nothing around it to show.
        ops = sum(_within(step, block) for step in self.before.steps)
        return block if ops > 2 else ""

    def _counts(self) -> Table:
        fused = Counter(fusion.rule for fusion in self.fused)
        declined = Counter(miss.rule for miss in self.declined)
        rows = ([rule, str(fused[rule]), str(declined[rule])] for rule in sorted(fused | declined))
        return Table.of([["rule", "fused", "declined"], *rows])

    def _sizes(self) -> Table:
        sides = (self.before, self.after)
        scale = max(0, min(3, (self.before.intermediate_bytes.bit_length() - 1) // 10))
        unit = ("B", "KiB", "MiB", "GiB")[scale]
        sizes = (f"{side.intermediate_bytes / 1024**scale:.{min(scale, 1)}f}" for side in sides)
        return Table.of(
            [
                ["", "before", "after"],
                ["nodes", *(str(side.nodes) for side in sides)],
                ["intermediates", *(f"{size} {unit}" for size in sizes)],
            ]
        )

    def _fused(self) -> list[tuple[str, list[str], str]]:
        def detail(fusion: Fusion) -> str:
            words = f"_{fusion.op.replace('.', '_')}_"
            others = [s for s in fusion.steps if s != fusion.rule and f"_{s}_" not in words]
            return fusion.op + (f", with {', '.join(others)}" if others else "")

        return _grouped((fusion.rule, fusion.path, detail(fusion)) for fusion in self.fused)

    def _declined(self) -> list[tuple[str, list[str], str]]:
        return _grouped(
            (m.rule, m.path, f"{m.reason} ({Path(m.source).name})" if m.source else m.reason)
            for m in self.declined
        )


def _within(step: Step, block: str) -> bool:
    return not block or f"{step.path}.".startswith(f"{block}.")


def _grouped(entries: Iterable[tuple[str, str, str]]) -> list[tuple[str, list[str], str]]:
    groups: dict[tuple[str, str], list[str]] = {}
    for rule, path, detail in entries:
        groups.setdefault((rule, detail), []).append(path or _WHOLE_MODEL)
    return [(rule, _abbreviate(paths), detail) for (rule, detail), paths in groups.items()]


def _abbreviate(paths: list[str]) -> list[str]:
    """layers.0.mlp, layers.1.mlp and layers.2.mlp become layers.{0-2}.mlp."""
    families: dict[tuple[str, str], set[int]] = {}
    for path in paths:
        index = _INDEX.search(path)
        around = (path[: index.start()], path[index.end() :]) if index else (path, "")
        families.setdefault(around, set()).update([int(index[0])] if index else [])
    return [head + _ranges(sorted(numbers)) + tail for (head, tail), numbers in families.items()]


def _ranges(numbers: list[int]) -> str:
    runs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    text = ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)
    return f"{{{text}}}" if len(numbers) > 1 else text


def _wrap(text: str, width: int, indent: int) -> list[str]:
    margin = " " * indent
    return textwrap.wrap(
        text, width, initial_indent=margin, subsequent_indent=2 * margin, break_long_words=False
    )
